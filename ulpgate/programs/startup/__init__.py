"""`ulpgate run` puts this folder on PYTHONPATH, so that Python finds its `sitecustomize`."""

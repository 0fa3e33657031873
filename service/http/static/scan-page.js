// The form that scans a whole model.

import { getCapabilities, submit } from "./api.js";
import { fill, h, labelled, select } from "./dom.js";
import { clearProblem, showProblem } from "./form-problem.js";
import { openReport } from "./requests.js";
import { SCAN_FORMATS } from "./schema.js";

function field(title, hint, control) {
  return h("div.field", labelled([h("strong", title), h("span.hint", ` ${hint}`)], control));
}

function scanForm() {
  const file = (name, accept) => h("input", { type: "file", name, accept, required: true });
  const weights = h("input", { type: "file", name: "data", multiple: true });
  const start = h("button.primary", "Scan");
  const onsubmit = async (event) => {
    event.preventDefault();
    clearProblem(form);
    Object.assign(start, { disabled: true, textContent: "Uploading…" });
    const uploads = [...new FormData(form)]
      .filter(([, file]) => file.name)
      .map(([part, file]) => ({ part, file, field: part }));
    await submit("scan", null, uploads, { dtype: form.elements.dtype.value }).then(
      openReport,
      (error) => showProblem(form, error),
    );
    Object.assign(start, { disabled: false, textContent: "Scan" });
  };
  const form = h(
    "form.card.page.narrow",
    { onsubmit },
    field("Model", "an ONNX file, in fp32", file("model", ".onnx")),
    field("External data", "only if the model keeps its weights in other files", weights),
    field(
      "Batch",
      "real inputs, by the model's input names",
      file("inputs", ".npz,.npy,.safetensors"),
    ),
    field("Format", "to run it in", select({ name: "dtype" }, SCAN_FORMATS)),
    h("div.actions.submit", start),
  );
  return form;
}

export async function scanPage({ view }) {
  const { scan: canScan } = await getCapabilities();
  const hint =
    "Runs a model on your batch in fp32 and in a narrower format. It finds where the narrow run " +
    "first goes wrong, and which nodes to keep in fp32.";
  const refusal = [
    "This service cannot scan. Its operator can install ",
    h("code", "ulpgate[onnx]"),
    ".",
  ];
  fill(
    view,
    h("header", h("h1", "Scan a model"), h("p.hint", hint)),
    canScan ? scanForm() : h("p.problem", { role: "alert" }, refusal),
  );
}

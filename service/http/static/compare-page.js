// The form that compares a tensor program with its PyTorch baseline.

import { getCapabilities } from "./api.js";
import { toComparison, toComparisonDraft } from "./comparison-draft.js";
import { fill, h } from "./dom.js";
import { draftForm, rareFields, withExamples } from "./draft-form.js";
import { currentDraft, currentFiles, useForm } from "./draft-store.js";
import { COMPARISON_EXAMPLES } from "./examples.js";
import * as fields from "./form-fields.js";
import { runComparison } from "./requests.js";
import { COMPARISON } from "./schema.js";
import { prose } from "./vocabulary.js";

const HINT =
  "Runs both programs on the example from `get_inputs()`, then at other scales, signs, strides " +
  "and sizes. Errors are measured against fp64, so there is no tolerance to choose.";

function comparisonForm() {
  const side = (role, title, hint, usual) =>
    h(
      "div.card.page",
      fields.programField(role, title, hint),
      fields.textField(`${role}_name`, `${title}'s name`, "a function or module in it", usual),
    );
  const option = (name, title, hint) =>
    fields.textField(name, title, hint, COMPARISON[name].default?.toString());
  const read = () => toComparison(currentDraft(), currentFiles());
  return draftForm(
    { route: "compare", label: "Compare", read, send: runComparison },
    h(
      "div.columns",
      side("baseline", "Baseline", "PyTorch, with `get_inputs`", "Model"),
      side("candidate", "Candidate", "PyTorch, Triton or CUDA launches", "ModelNew"),
    ),
    h(
      "div.card.field-grid",
      fields.filesField("files", "Further files", ".cu, headers"),
      fields.rangesField("that trials stay inside", "Add an argument"),
      fields.switchField("backward", "Also judge the gradients"),
    ),
    rareFields(
      "Trials, precision and more",
      option("vary", "Arguments to vary", "by name or position; else all"),
      option("precision", "Accepted precision", "`tf32`, a format, or bits"),
      fields.choiceField("sizes", "Sizes", [
        ["", "others too"],
        ["false", "only the example's"],
      ]),
      option("trials", "Trials"),
      option("seed", "Seed"),
      option("timeout", "Timeout", "seconds for one call"),
      fields.archField(),
      option("fail_on", "Gate", "a severity, or warnings' codes"),
      fields.switchField("stop_early", "Stop at a regression that fails the gate"),
      fields.programField("reference", "Reference", "else the baseline, in fp64"),
      option("reference_name", "Reference's name"),
    ),
  );
}

export async function comparePage({ view, signal }) {
  const { source, compare } = await getCapabilities();
  if (signal.aborted) return;
  useForm("compare");
  const need = source
    ? "install `ulpgate[torch]`"
    : "start it with `--allow-source` and a token, since a comparison runs your code";
  const refusal = `This service cannot compare. Its operator can ${need}. \`ulpgate compare\` does the same on your own machine.`;
  fill(
    view,
    h("header", h("h1", "Compare a kernel with its baseline"), h("p.hint", prose(HINT))),
    compare
      ? withExamples(COMPARISON_EXAMPLES, toComparisonDraft, comparisonForm)
      : h("p.problem", { role: "alert" }, prose(refusal)),
  );
}

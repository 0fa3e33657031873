// The form for one's own rewrite.

import { checkRequest, fieldError, getCapabilities, listEntries } from "./api.js";
import { button, fill, h } from "./dom.js";
import { draftForm, rareFields, withExamples } from "./draft-form.js";
import { currentDraft, currentFiles, useForm } from "./draft-store.js";
import { entrySide, toDraft, toRequest, toTensors, withoutDefaults } from "./draft.js";
import { EXAMPLES, SOURCE_EXAMPLES } from "./examples.js";
import * as fields from "./form-fields.js";
import { run } from "./requests.js";
import { BACKENDS } from "./schema.js";
import { ALL_FORMATS, prose, ROLES, splitSide } from "./vocabulary.js";

const BACKEND_LABELS = { simulator: "simulator: CUDA's functions, on a CPU" };

function fieldGroups(entries, allowsSource) {
  const formulas = [
    fields.sideField("candidate", "Candidate", "the rewrite", allowsSource),
    fields.sideField("baseline", "Baseline", "optional: what it replaces", allowsSource),
    fields.codeField(
      "reference",
      "Reference",
      "optional: the exact mathematics; else the baseline, else the candidate",
    ),
    fields.entryField(entries),
  ];
  const inputs = [
    fields.formatsField(),
    fields.rangesField("blank: every finite value, or the entry's", "Add a variable"),
    fields.tensorsField(),
    fields.toleranceField(),
    fields.switchField("repair", "If it is unsafe, search for repairs"),
  ];
  const backends = BACKENDS.map((name) => [
    name === "auto" ? "" : name,
    BACKEND_LABELS[name] ?? name,
  ]);
  const rare = rareFields(
    "Rows, sampling and more",
    fields.textField("length", "Row length", "64, or 64, 1024, or x=64, y=32", "scalars"),
    fields.textField("samples", "Samples", null, "all inputs, up to 2^32"),
    fields.textField("seed", "Seed", null, "0"),
    fields.choiceField("output_dtype", "Output format", [["", "the input's"], ...ALL_FORMATS]),
    fields.choiceField("backend", "Back end", backends),
    fields.archField(),
    fields.codeField("scale", "Scale", "a formula, for sums that cancel"),
    fields.codeField("precondition", "Precondition", "inputs where it is false are left out"),
    fields.codeField("fpcore", "FPCore", "programs, in place of formulas"),
    fields.codeField("other", "Other fields", "as JSON", '{"points": {"x": [1, 2.5, "inf"]}}'),
    fields.switchField("parity", "Any bit that differs from the baseline's is a regression"),
  );
  return [
    h("div.columns.wide-first", h("div.card.page", formulas), h("div.card.page", inputs)),
    rare,
  ];
}

/** A mistyped name is a new variable, and its sweep would blame the rewrite. */
async function refuseStrayVariable(request, remedy) {
  const { variables } = await checkRequest(request);
  if (!variables.reference) return;
  const given = Object.keys({ ...request.ranges, ...request.points });
  const refuse = (role, problem) => {
    const advice = "It would be swept as a variable of its own. Correct it, or give it a range.";
    throw Object.assign(fieldError(role, `${problem}. ${advice}`), { remedy });
  };
  const lacking = (names, known) => names?.find((name) => ![...known, ...given].includes(name));
  const listed = (names) => `which has \`${names.join(", ")}\``;
  for (const role of ROLES.filter((each) => request[each])) {
    const stray = lacking(variables[role], variables.reference);
    if (stray) refuse(role, `\`${stray}\` is not in the reference, ${listed(variables.reference)}`);
  }
  const own = variables.candidate;
  const unused = own?.length && lacking(variables.reference, own);
  const source = ["reference", "baseline"].find((field) => request[field]);
  if (unused && source) refuse(source, `\`${unused}\` is not in the candidate, ${listed(own)}`);
}

function requestForm(entries, allowsSource) {
  const read = async () => {
    const request = toRequest(currentDraft(), entries);
    const tensors = toTensors(currentDraft(), currentFiles());
    // The entry may have changed since the page was opened.
    return [withoutDefaults(request, request.approximation ? await listEntries() : []), tensors];
  };
  const send = async (request, tensors, attempt) => {
    const anyway = button("Run anyway", () => attempt(run));
    // The check cannot see an upload, and the service refuses a variable that has no tensor.
    if (!tensors.length) await refuseStrayVariable(request, anyway);
    await run(request, tensors);
  };
  const onchange = ({ elements }) => {
    for (const name of [...ROLES, "reference"])
      elements[name].placeholder = splitSide(entrySide(currentDraft(), name, entries)).text;
  };
  return draftForm(
    { route: "evaluate", label: "Evaluate", read, send, onchange },
    fieldGroups(entries, allowsSource),
  );
}

export async function formPage({ view, signal }) {
  const [entries, { source: allowsSource }] = await Promise.all([listEntries(), getCapabilities()]);
  if (signal.aborted) return;
  useForm("evaluate", toDraft({}));
  const hint =
    "Formulas are Python expressions, with `name = …` lines before the last. Each operation rounds " +
    "once, and `fp32(v)` converts." +
    (allowsSource ? "" : " This service does not take CUDA, PTX or C source.");
  const examples = { ...EXAMPLES, ...(allowsSource && SOURCE_EXAMPLES) };
  fill(
    view,
    h("header", h("h1", "Evaluate a rewrite"), h("p.hint", prose(hint))),
    withExamples(examples, toDraft, () => requestForm(entries, allowsSource)),
  );
}

// The form's fields, built from the draft. The form writes every control back to it by its name.

import { button, fill, h, labelled, select, textInput } from "./dom.js";
import { currentDraft, currentFiles, removeRow, setControl } from "./draft-store.js";
import { OPTIONS, rowsOf, TERMS } from "./draft.js";
import { ARCHES, IMPLEMENTATION, PRESETS } from "./schema.js";
import { ALL_FORMATS, FLOAT_FORMATS, INTEGER_FORMATS, LANGUAGES, prose } from "./vocabulary.js";

const LAUNCH = '{"kernel": "scale", "block": 256, "args": {"out": "result", "size": "count"}}';

const held = (name) => currentDraft()[name];
const caption = (title, hint) => [h("strong", title), hint && h("span.hint", " ", prose(hint))];
const text = (name, attributes) => textInput({ name, value: held(name), ...attributes });
const choice = (name, choices, attributes) => select({ name, ...attributes }, choices, held(name));
const tick = (name, label) =>
  h(
    "label",
    h("input", { type: "checkbox", name, checked: Boolean(held(name)) }),
    h("span", label),
  );

function codeArea(name, attributes) {
  const plain = { spellcheck: "false", autocapitalize: "off", autocorrect: "off" };
  return h("textarea", { name, rows: 1, ...plain, ...attributes }, held(name));
}

/** A problem with a control is shown at the end of the field that holds it. */
const field = (title, hint, control) => h("div.field", labelled(caption(title, hint), control));

export const codeField = (name, title, hint, placeholder) =>
  field(title, hint, codeArea(name, { placeholder }));
export const textField = (name, title, hint, placeholder) =>
  field(title, hint, text(name, { placeholder }));
export const choiceField = (name, title, choices) => field(title, null, choice(name, choices));
export const switchField = (name, title) => h("div.field", h("div.checks", tick(name, title)));

export const archField = () =>
  choiceField("arch", "Simulated device", [["", "(default)"], ...ARCHES]);

/** A box of Python, which a file can fill. */
export function programField(name, title, hint) {
  const area = codeArea(name, { rows: 2, wrap: "off" });
  const oninput = async (event) => {
    event.stopPropagation();
    area.value = await picker.files[0].text();
    picker.value = ""; // so that the same file can be opened again
    area.dispatchEvent(new Event("input", { bubbles: true }));
  };
  const picker = h("input", { type: "file", accept: ".py", hidden: true, oninput });
  const open = button("Open a file", () => picker.click(), { class: "link" });
  open.setAttribute("aria-label", `Open a file as the ${name}`);
  return h("div.side", open, picker, field(title, hint, area));
}

function arithmeticOptions(role) {
  const isSwitch = (name) => IMPLEMENTATION[name].type === "boolean";
  const chooser = (name) => {
    const { title, description, enum: values = ALL_FORMATS, default: usual } = IMPLEMENTATION[name];
    const choices = [["", usual ? `(${usual})` : "(default)"], ...values];
    return labelled(title, choice(`${role}.${name}`, choices, { title: description }));
  };
  const toggle = (name) =>
    tick(`${role}.${name}`, [
      h("code", name),
      " ",
      h("span.hint", prose(IMPLEMENTATION[name].description)),
    ]);
  return h(
    "details.field",
    { open: OPTIONS.some((name) => held(`${role}.${name}`)) },
    h("summary", "Arithmetic"),
    h("div.toolbar", OPTIONS.filter((name) => !isSwitch(name)).map(chooser)),
    h("div.checks.stacked", OPTIONS.filter(isSwitch).map(toggle)),
  );
}

export function sideField(role, title, hint, allowsSource) {
  const languages = Object.entries(LANGUAGES).map(([name, { label }]) => [name, label]);
  const language = choice(`${role}.language`, languages, {
    "aria-label": `Language of the ${role}`,
  });
  const about = h("p.hint");
  const extras = {
    launch: codeField(`${role}.launch`, "Launch", "as JSON, for a `__global__` kernel", LAUNCH),
    flags: textField(`${role}.flags`, "Compiler flags", "optional"),
    multiple_of: textField(`${role}.multiple_of`, "Multiple of", "if no other size ever comes"),
  };
  const update = () => {
    for (const [name, element] of Object.entries(extras))
      element.hidden = !LANGUAGES[language.value].extras.includes(name);
    fill(about, language.value !== "formula" && prose(IMPLEMENTATION[language.value].description));
  };
  language.addEventListener("change", update);
  update();
  return h(
    "div.side.page.tight",
    (allowsSource || language.value !== "formula") && language,
    field(title, hint, codeArea(role, { rows: 2 })),
    about,
    Object.values(extras),
    arithmeticOptions(role),
  );
}

export function entryField(entries) {
  const hint = "optional: an id or a glob, which supplies what you leave blank";
  return [
    field("Catalogue entry", hint, text("approximation", { list: "entry-ids" })),
    h(
      "datalist",
      { id: "entry-ids", hidden: true },
      entries.map(({ id }) => h("option", { value: id })),
    ),
  ];
}

export function formatsField() {
  const group = (formats) =>
    h(
      "div.checks",
      formats.map((name) => tick(`dtype.${name}`, name)),
    );
  const hasIntegers = INTEGER_FORMATS.some((name) => held(`dtype.${name}`));
  return h(
    "fieldset.field",
    h("legend", caption("Formats")),
    group(FLOAT_FORMATS),
    h("details", { open: hasIntegers }, h("summary", "Integers"), group(INTEGER_FORMATS)),
    h(
      "p.hint",
      "All of fp32, or all pairs of fp16, is a long sweep of 4 billion inputs. A range or a sample shortens it.",
    ),
  );
}

/** `rowOf(path, variable, remove)` builds a row around its variable's box and its button. */
function rowsField(group, legend, addLabel, rowOf) {
  const list = h("div.page.tight");
  const build = (row, number) => {
    const variable = text(`${row}.name`, { "aria-label": "Variable", placeholder: "name" });
    const onclick = () => {
      removeRow(group, number);
      draw();
    };
    const remove = { type: "button", "aria-label": "Remove this row", title: "Remove", onclick };
    return h("div.field", rowOf(row, variable, h("button.quiet", remove, "✕")));
  };
  const draw = () => fill(list, rowsOf(currentDraft(), group).map(build));
  const add = () => {
    setControl(`${group}.${list.children.length}.name`, "");
    draw();
    list.lastChild.querySelector("[aria-label=Variable]").focus();
  };
  draw();
  return h(
    "fieldset",
    h("legend", legend),
    list,
    h("button.link", { type: "button", onclick: add }, addLabel),
  );
}

/** Two boxes for the ends of a range, around `variable`. An empty one leaves that end open. */
export function rangeRow(label, variable, attributesOf, ...more) {
  const [from, to] = ["from", "to"].map((word, end) =>
    textInput({
      "aria-label": `${label} ${word}`,
      placeholder: end ? "inf" : "-inf",
      ...attributesOf(end),
    }),
  );
  return h("div.range", from, "≤", variable, "≤", to, more);
}

export const rangesField = (hint, addLabel) =>
  rowsField("ranges", caption("Ranges", hint), addLabel, (row, variable, remove) => {
    const endOf = (end) => ({ name: `${row}.${end}`, value: held(`${row}.${end}`) });
    return rangeRow("Range", variable, endOf, remove);
  });

function fileInput(name, attributes) {
  const input = h("input", { type: "file", name, ...attributes });
  const chosen = new DataTransfer();
  for (const file of currentFiles().get(name) ?? []) chosen.items.add(file);
  input.files = chosen.files;
  return input;
}

export function filesField(name, title, hint) {
  const input = fileInput(name, { multiple: true });
  const remove = () => {
    input.value = "";
    setControl(name, input.files);
    setControl("wanted", []);
  };
  return h(
    "div.side",
    button("Remove", remove, { class: "link", "aria-label": `Remove the ${title.toLowerCase()}` }),
    field(title, hint, input),
  );
}

export const tensorsField = () =>
  rowsField(
    "points",
    caption("Tensors", "real values, in place of ranges"),
    "Add a tensor file",
    (row, variable, remove) =>
      h(
        "div.tensor",
        variable,
        text(`${row}.tensor`, {
          "aria-label": "Tensor name",
          placeholder: "its name in the file",
        }),
        remove,
        fileInput(`${row}.file`, { "aria-label": "Tensor file" }),
      ),
  );

export function toleranceField() {
  const terms = TERMS.map((term) =>
    labelled(term, text(`tolerance.${term}`, { placeholder: "0" })),
  );
  const custom = h("div.toolbar.even", { hidden: held("tolerance") !== "custom" }, terms);
  const choices = [["", "default: strict, or the entry's"], ...PRESETS, ["custom", "your own…"]];
  const onchange = ({ target }) => (custom.hidden = target.value !== "custom");
  return h(
    "div.field",
    labelled(caption("Tolerance"), choice("tolerance", choices, { onchange })),
    custom,
  );
}

// What the forms of an evaluation and a comparison share: the examples, sending, and faults.

import { curlCommand } from "./curl.js";
import { showText } from "./dialogs.js";
import { button, fill, h } from "./dom.js";
import { canUndo, currentDraft, replaceDraft, setControl, undoReplacing } from "./draft-store.js";
import { clearProblem, controlNames, showProblem } from "./form-problem.js";

/**
 * `read()` gives the request and its uploads, which `send` takes with `attempt`, by which a
 * remedy can try again. `onchange(form)` follows each edit.
 */
export function draftForm({ route, label, read, send, onchange }, ...fields) {
  const attempt = async (action) => {
    clearProblem(form);
    start.disabled = true;
    try {
      await action(...(await read()), attempt);
    } catch (error) {
      showProblem(form, error, (path) => controlNames(currentDraft(), path));
    }
    start.disabled = false;
  };
  const onsubmit = (event) => {
    event.preventDefault();
    attempt(send);
  };
  const oninput = ({ target }) => {
    setControl(
      target.name,
      target.type === "checkbox" ? target.checked : (target.files ?? target.value),
    );
    onchange?.(form);
  };
  const onkeydown = (event) =>
    event.key === "Enter" && (event.ctrlKey || event.metaKey) && start.click();
  const start = h("button.primary", { title: "Ctrl+Enter" }, label);
  const asCurl = (request, uploads) => showText("As curl", curlCommand(route, request, uploads));
  const form = h(
    "form.page",
    { onsubmit, onkeydown, oninput },
    fields,
    h(
      "div.actions.submit",
      start,
      button("Copy as curl", () => attempt(asCurl)),
    ),
  );
  onchange?.(form);
  return form;
}

/** The form that `build()` makes, under buttons that replace its draft by `draftOf(example)`. */
export function withExamples(examples, draftOf, build) {
  const holder = h("div");
  const show = () => {
    undo.hidden = !canUndo();
    fill(holder, build());
  };
  const changing = (change) => () => {
    change();
    show();
  };
  const loading = (request) => changing(() => replaceDraft(draftOf(request)));
  const undo = button("↶ Restore what you typed", changing(undoReplacing));
  show();
  return [
    h(
      "div.actions.small",
      h("span.hint", "Examples"),
      Object.entries(examples).map(([name, request]) => button(name, loading(request))),
      button("Clear", loading({}), { class: "quiet" }),
      undo,
    ),
    holder,
  ];
}

/** Fields that few need, folded away unless the draft uses one. */
export function rareFields(title, ...fields) {
  const grid = h("div.field-grid", fields);
  const open = [...grid.querySelectorAll("[name]")].some(({ name }) => currentDraft()[name]);
  return h("details.card", { open }, h("summary", title), grid);
}

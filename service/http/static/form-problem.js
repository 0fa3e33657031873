// Shows a fault of a request beside the control that caused it.

import { h } from "./dom.js";
import { rowsOf } from "./draft.js";
import { prose } from "./vocabulary.js";

/** Puts the caret on the fault, and returns its line with the word marked and a caret under it. */
function pointAt(area, { line, column }) {
  const lines = area.value.split("\n");
  const characters = [...(lines[line - 1] ?? "")]; // columns count code points
  const before = characters.slice(0, column - 1).join("");
  const rest = characters.slice(column - 1).join("");
  const word = rest.match(/^([\p{L}\d_.]+|.)?/u)[0];
  const start = lines
    .slice(0, line - 1)
    .reduce((sum, text) => sum + text.length + 1, before.length);
  area.setSelectionRange(start, start + word.length);
  const caret = `\n${before.replaceAll(/[^\t]/gu, " ")}${"^".repeat(word.length || 1)}`;
  return h("pre", before, h("mark", word || " "), rest.slice(word.length), caret);
}

/** The names of the controls that a path in a request may mean, the likeliest first. */
export function controlNames(draft, path) {
  const [group, key, ...rest] = path.split(".");
  const row = rowsOf(draft, group).find((each) => draft[`${each}.name`].trim() === key);
  const inRow = row ? [`${row}.file`, [row, ...rest].join("."), `${row}.0`] : [];
  const inOther = draft.other?.includes(`"${group}"`) ? ["other"] : [];
  return [...inRow, path, ...inOther, `${group}.${key}`, group];
}

export function clearProblem(form) {
  form.querySelector("#problem")?.remove();
  form.querySelector("[aria-invalid]")?.removeAttribute("aria-invalid");
}

/** What the page calls a control: its own caption, or its group's. */
function labelOf(control) {
  const [label, group] = [control.closest("label"), control.closest("fieldset")];
  const caption = group?.querySelector("legend") ?? label?.querySelector("span");
  return (caption?.querySelector("strong, code") ?? caption)?.textContent;
}

/** The label, with the row or the key of the JSON that a path means. */
function placeName(form, control, path) {
  const row = form.elements[control.name.replace(/(\.\d+)\..*|$/, "$1.name")]?.value;
  const key = control.name === "other" ? path : path.split(`${control.name}.`)[1];
  const part = row || (control.tagName === "TEXTAREA" && key !== "other" && key);
  return [labelOf(control), part].filter(Boolean).join(", ");
}

/** Puts labels for the API's names in a message. A word of the user's own code stays as it is. */
function relabelled(message, controls, controlFor) {
  const typed = controls.filter(({ tagName }) => tagName === "TEXTAREA").map(({ value }) => value);
  const words = new Set(typed.join(" ").match(/\w+/g));
  return message.replaceAll(/`(\w+)(?:\.(\w+))?`/g, (whole, name, key) => {
    const label = !words.has(name) && controlFor(name) && labelOf(controlFor(name));
    if (!label || (label.toLowerCase() === name && name !== "launch")) return whole;
    return `${key ? `\`${key}\` in ` : ""}“${label}”`;
  });
}

/** `namesOf(path)` lists the controls to try. `error.remedy` is a button to show with it. */
export function showProblem(form, error, namesOf = (path) => [path]) {
  // A formula that needs another field is not at fault itself.
  const wanted = error.message.match(/\bgive `(\w+)`/)?.[1];
  const [path, position] = form.elements.namedItem(wanted)
    ? [wanted]
    : [error.field, error.position];
  const controls = [...form.elements].filter((control) => !control.closest("[hidden]"));
  const named = (name) =>
    controls.find((control) => control.name === name) ??
    controls.find((control) => control.name.startsWith(`${name}.`));
  const control = path && namesOf(path).map(named).find(Boolean);
  const sibling = (name) => named(`${path?.split(".")[0]}.${name}`) ?? named(name);
  const hasPlace =
    position && control?.tagName === "TEXTAREA" && control.name !== "other" && control.value;
  const place = position ? `, line ${position.line}, column ${position.column}` : "";
  const problem = h(
    "div.problem",
    { role: "alert", id: "problem" },
    control && h("strong", `${placeName(form, control, path)}${place}: `),
    !control && path && path !== "request" && h("strong", `${path}${place}: `),
    prose(relabelled(error.message, controls, sibling)),
    hasPlace && pointAt(control, position),
    error.remedy && h("div.actions.small", error.remedy),
  );
  // A browser takes choosing the same file again for no change, unless the control is empty.
  if (error.isStale && control) {
    control.value = "";
    control.dispatchEvent(new Event("input", { bubbles: true }));
  }
  if (control) {
    control.closest(".field").append(problem);
    control.closest("details")?.setAttribute("open", "");
    control.setAttribute("aria-invalid", "true");
    control.setAttribute("aria-errormessage", "problem");
    control.focus();
  } else form.querySelector(".submit").before(problem);
  problem.scrollIntoView({ block: "nearest" });
  problem.querySelector("mark")?.scrollIntoView({ block: "nearest", inline: "center" });
}

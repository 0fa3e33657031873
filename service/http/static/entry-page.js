// One catalogue entry: where it comes from, its formulas, and its verdict in each format.

import { getEntry } from "./api.js";
import { button, facts, fill, h, section } from "./dom.js";
import { cellOf, changes, loadCells, showsCuda } from "./matrix-cells.js";
import { functionsSwitch, matrixView, stopBar } from "./matrix-view.js";
import { count, toJson } from "./numbers.js";
import { editRequest } from "./requests.js";
import { requestFacts } from "./source-view.js";
import { ALL_FORMATS, entryCode, pageLink, prose } from "./vocabulary.js";

/** One that its project uses, else the first that it takes. */
function startingFormat({ work, used_for: used }) {
  const taken = ALL_FORMATS.filter((dtype) => dtype in work);
  return taken.find((dtype) => used?.includes(dtype)) ?? taken[0];
}

function variantSection({ formats, min_length: least, request }) {
  const title = [
    formats ? `In ${formats.join(", ")}` : "In every format",
    least > 0 && `from length ${count(least)} on`,
  ];
  const hint = "These replace the fields above.";
  return section(title.filter(Boolean).join(", "), hint, facts(requestFacts(request)));
}

export async function entryPage({ view, id, signal }) {
  const [entry] = await Promise.all([getEntry(id), loadCells()]);
  if (signal.aborted) return;
  document.title = `${entry.id} · ulpgate`;
  const [matrix, bar] = [matrixView([entry], ALL_FORMATS, { hasNames: false }), stopBar()];
  const edit = () => {
    const { approximation, dtype, backend } = cellOf(entry, startingFormat(entry));
    editRequest({ approximation, dtype, backend: showsCuda() ? backend : null });
  };
  const origin = facts([
    ["project", entry.project],
    ["upstream file", entry.source && h("code", entry.source)],
    ["used for", entry.used_for?.join(", ")],
    ["applies to", entry.applies_to?.join(", ") ?? "every float format"],
  ]);
  fill(
    view,
    h(
      "header.title",
      h("h1", entryCode(entry.id)),
      h(
        "div.actions.small",
        button("Open in the form", edit, { class: "primary" }),
        h("a.button", { href: pageLink("history", { approximation: entry.id }) }, "Its reports"),
      ),
    ),
    h("p", prose(entry.description)),
    h("p.hint", prose(entry.note)),
    functionsSwitch(),
    matrix.elements,
    h(
      "div.columns.wide-first",
      h(
        "div.page",
        section("Formulas", null, facts(requestFacts(entry.request))),
        entry.variants.map(variantSection),
      ),
      section("Origin", null, origin),
    ),
    bar.element,
  );
  const refresh = () => [matrix, bar].forEach((part) => part.refresh());
  refresh();
  // A verdict is of the entry as it is now, and must not stand beside the formulas that it had.
  const update = async () => {
    const now = await getEntry(id).catch((error) => (error.status === 404 ? null : entry));
    if (signal.aborted) return;
    if (toJson(now) === toJson(entry)) refresh();
    else dispatchEvent(new Event("hashchange"));
  };
  changes.addEventListener("change", update, { signal });
}

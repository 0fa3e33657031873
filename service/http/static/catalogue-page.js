// The catalogue, as a matrix of entry by format.

import { getCapabilities, listEntries } from "./api.js";
import { confirmed } from "./dialogs.js";
import { fill, filterBar, h, labelled, textInput, valuesOf } from "./dom.js";
import { canRun, cellOf, changes, enqueue, isLong, loadCells, stateOf } from "./matrix-cells.js";
import { functionsSwitch, matrixView, stopBar } from "./matrix-view.js";
import { compactCount, counted } from "./numbers.js";
import {
  choiceFilter,
  outcomeCounts,
  outcomeFilters,
  outcomeLegend,
  passesFilters,
} from "./outcome.js";
import { ALL_FORMATS, formatSpelled, pageLink, replaceLink } from "./vocabulary.js";

const totalWork = (cells) => compactCount(cells.reduce((sum, cell) => sum + cell.work, 0));

/** So that "h-swish", "h_swish" and "HSwish" are one word. */
const folded = (text) => text.toLowerCase().replaceAll(/[-_]/g, "");

/** The entries and formats that pass the filters. A word that names a format chooses its column. */
function selection(entries, filters) {
  const words = folded(filters.search).split(/[\s,]+/);
  const named = words.map(formatSpelled).filter(Boolean);
  const formats = (named.length ? named : ALL_FORMATS).filter((dtype) =>
    [dtype, ""].includes(filters.format),
  );
  const cellsOf = (entry) =>
    formats.filter((dtype) => dtype in entry.work).map((dtype) => cellOf(entry, dtype));
  const shown = entries.filter((entry) => {
    const text = folded([entry.id, entry.description, entry.project, entry.source].join(" "));
    return (
      [entry.project, ""].includes(filters.project) &&
      words.every((word) => formatSpelled(word) || text.includes(word)) &&
      cellsOf(entry).some((cell) => passesFilters(stateOf(cell), filters))
    );
  });
  return { shown, formats, cells: shown.flatMap(cellsOf) };
}

function fillButtons() {
  let [quickCells, longCells] = [[], []];
  const fillLong = async () => {
    const message =
      `Together they run about ${totalWork(longCells)} inputs. Each one keeps the service's cores or GPU ` +
      "busy for seconds to minutes. They are sent a few at a time while this tab is open, and you can stop them.";
    if (await confirmed(`Start ${counted(longCells.length, "long sweep")}?`, message, "Start them"))
      enqueue(longCells);
  };
  const quick = h("button.primary", { type: "button", onclick: () => enqueue(quickCells) });
  const long = h("button", { type: "button", onclick: fillLong });
  const refresh = (cells) => {
    const empty = cells.filter((cell) => canRun(stateOf(cell)));
    [quickCells, longCells] = [empty.filter((cell) => !isLong(cell)), empty.filter(isLong)];
    quick.textContent = `Fill in ${counted(quickCells.length, "quick cell")} · ${totalWork(quickCells)} inputs`;
    long.textContent = `◷ ${counted(longCells.length, "long sweep")} · ${totalWork(longCells)} inputs…`;
    [quick.hidden, long.hidden] = [!quickCells.length, !longCells.length];
  };
  return { element: h("div.actions", quick, long), refresh };
}

export async function cataloguePage({ view, query, signal }) {
  const [entries, capabilities] = await Promise.all([
    listEntries(),
    getCapabilities(),
    loadCells(),
  ]);
  const projects = [...new Set(entries.map((entry) => entry.project).filter(Boolean))].sort();
  const search = {
    type: "search",
    name: "search",
    placeholder: "id, words or file",
    value: query.get("search"),
  };
  const filters = filterBar(
    () => {
      replaceLink(pageLink("catalogue", valuesOf(filters)));
      refresh();
    },
    labelled("Search", textInput(search)),
    choiceFilter("Project", "project", projects, query),
    choiceFilter("Format", "format", ALL_FORMATS, query),
    outcomeFilters(query),
  );
  const [tables, totals, buttons, bar] = [h("div.page"), h("div"), fillButtons(), stopBar()];
  let matrix, drawn;

  function refresh() {
    const { shown, formats, cells } = selection(entries, valuesOf(filters));
    const chosen = [shown.map((entry) => entry.id), formats].join();
    if (chosen !== drawn) {
      [matrix, drawn] = [matrixView(shown, formats), chosen];
      fill(tables, shown.length ? matrix.elements : h("p.card", "No entry matches."));
    }
    for (const part of [matrix, buttons, bar]) part.refresh(cells);
    fill(totals, outcomeCounts(cells.map(stateOf)));
  }

  fill(
    view,
    h(
      "header",
      h("h1", "Catalogue"),
      h(
        "p.hint",
        "Rewrites from real compilers and kernels, judged as catalogued. An empty cell shows how many inputs it ",
        "would run. A dot (•) marks the formats that the project really uses; the others are what-ifs.",
      ),
      outcomeLegend(),
    ),
    capabilities.catalogue_errors.map((fault) =>
      h("p.problem", { role: "alert" }, h("strong", "Left out: "), fault),
    ),
    filters,
    h("div.title", h("div.actions", functionsSwitch(), buttons.element), totals),
    tables,
    bar.element,
  );
  refresh();
  changes.addEventListener("change", refresh, { signal });
}

// The figures: counts and maxima, the histogram, and special inputs.

import { h, section, table } from "./dom.js";
import { compactCount, count, errorSize, short, toNumber } from "./numbers.js";
import { inWords } from "./outcome.js";
import { faded, logAxis, plot } from "./plot.js";
import { MEASURES } from "./schema.js";
import { asImplementation, rolesOf } from "./vocabulary.js";
import { inputsText } from "./witness-view.js";

/** Maxima are 0 where there is no finite result, which must not read as no error. */
export const hasFiniteResults = ({ histogram }) => histogram.some((bin) => bin.count);

/** Only a formula's operations are watched as they run. A kernel's or C's are not. */
function isWatched({ request, simulated }, role) {
  const { formula, library } = asImplementation(request[role]);
  return Boolean(formula) && !(simulated && library === "cuda");
}

function measuresTable(result) {
  const roles = rolesOf(result);
  const text = (role, name) => {
    const side = result[role];
    if (name === "intermediate_overflow" && !side[name] && !isWatched(result, role))
      return h("span.hint", "not counted");
    if (MEASURES[name].isCount) return side[name] ? count(side[name]) : h("span.hint", "0");
    return hasFiniteResults(side) ? errorSize(side[name]) : "none finite";
  };
  // An earlier release's report lacks the later measures.
  const rows = Object.keys(MEASURES)
    .filter((name) => result.candidate[name] != null)
    .sort((a, b) => MEASURES[a].isCount - MEASURES[b].isCount)
    .map((name) => [inWords(MEASURES[name].label), ...roles.map((role) => text(role, name))]);
  const places = roles
    .map((role) => result[role].worst)
    .map((worst) => (worst ? inputsText(worst, 6).replaceAll(", ", "\n") : "–"));
  if (!result.length)
    rows.splice(1, 0, [
      h("span.hint", "reached at"),
      ...places.map((text) => h("span.place", text)),
    ]);
  return table("figures", ["", ...roles], rows);
}

function histogramFigure(result, colours, width) {
  const edges = result.candidate.histogram.map((bin) => toNumber(bin.up_to));
  const edgeText = (edge) => (edge > 1000 ? `2<sup>${short(Math.log2(edge))}</sup>` : short(edge));
  const labels = edges.map((edge, index) =>
    edge < Infinity ? `≤${edgeText(edge)}` : `&gt;${edgeText(edges[index - 1])}`,
  );
  const data = rolesOf(result).map((role) => {
    const { histogram, overflow, nan } = result[role];
    const counts = [...histogram.map((bin) => bin.count), overflow + nan];
    const pattern = {
      shape: "/",
      fgcolor: colours[role],
      bgcolor: faded(colours[role], 0.25),
      size: 5,
      solidity: 0.4,
    };
    return {
      type: "bar",
      name: role,
      x: [...labels, "inf, NaN"],
      y: counts.map((each) => each || null),
      hovertext: counts.map((each) => `${role}: ${count(each)}`),
      hoverinfo: "text",
      marker:
        role === "candidate"
          ? { color: colours[role] }
          : { pattern, line: { color: colours[role], width: 1 } },
    };
  });
  const yaxis = logAxis(
    result.length ? "output elements" : "inputs",
    data.flatMap(({ y }) => y),
  );
  yaxis.ticktext = yaxis.tickvals.map(compactCount);
  yaxis.range[0] = -0.3; // so that a count of one has a bar
  const xaxis = {
    type: "category",
    title: { text: "error, ULP", standoff: 6 },
    tickangle: width < 400 ? -90 : 0,
    showline: true,
  };
  return { data, layout: { height: 350, showlegend: true, bargap: 0.25, xaxis, yaxis } };
}

export function measuresSections(result, signal) {
  const histogram = plot({
    label: "Histogram of errors",
    figure: (colours, width) => histogramFigure(result, colours, width),
    signal,
  });
  const hint = `Errors cover the finite results${result.exhaustive ? "" : " of a sample, so maxima are lower bounds"}.`;
  return h(
    "div.columns",
    section("Measures", hint, measuresTable(result)),
    section("Histogram", "Each bar starts where the one before it ends.", histogram.element),
  );
}

function pointsTable(points, result) {
  const roles = rolesOf(result);
  const row = (point) => [
    inputsText(point, 9),
    short(point.reference, 9),
    ...roles.map((role) => short(point[role], 9)),
  ];
  return table("figures.mono", ["input", "reference", ...roles], points.map(row));
}

export function pointSections(result) {
  const folded = (title, hint, points) =>
    points.length > 0 &&
    h("details.card", h("summary", title), h("p.hint", hint), pointsTable(points, result));
  return [
    folded(
      "Hidden NaNs",
      "The reference has no value here, yet the candidate returns a number.",
      result.undefined_examples,
    ),
    folded(
      "Special inputs",
      "Zeros, infinities and NaN. The verdict covers them where the summary or a witness says so.",
      result.specials,
    ),
  ];
}

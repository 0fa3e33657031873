// Generated rows: where each family fails.

import { toleranceLevels } from "./error-curve.js";
import { fill, h, section, toggles } from "./dom.js";
import { count, counted, errorSize, short, toNumber } from "./numbers.js";
import { faded, levelLine, logAxis, plain, plot, sideStyle, ULP_FLOOR } from "./plot.js";

const isUnjudged = (level) => level.judged === 0;

function levelText(family, level) {
  if (isUnjudged(level)) return `${family.parameter} ${short(level.level)}: not judged`;
  return (
    `${family.parameter} ${short(level.level)}: ${counted(level.rows, "row")}, ` +
    `${count(level.violations)} violating, ${count(level.regressions)} regressing`
  );
}

/** A bar for each level, taller where it is worse. */
function levelStrip(family) {
  const state = (level) =>
    level.regressions ? "regressing" : level.violations ? "violating" : "clear";
  const bars = family.levels.map((level) =>
    h("span", { class: state(level), title: levelText(family, level) }),
  );
  return h("span.strip", { "aria-hidden": "true" }, bars);
}

/** The report's onset, and a count of the failing levels that it does not speak for. */
function failingLevels({ parameter, onset, direction, levels }) {
  if (direction === "every") return `${parameter} at every level`;
  const isCovered = ({ level }) =>
    ({ from: level >= onset, "up to": level <= onset })[direction] ?? level === onset;
  const others = levels.filter((level) => level.regressions && !isCovered(level)).length;
  const rest = others ? `, and ${counted(others, "other level")}` : "";
  return `${parameter} ${direction ?? "at"} ${short(onset, 3)}${rest}`;
}

function onsetText(family) {
  if (family.failing) return h("span.bad", `✕ ${failingLevels(family)}`);
  return h("span.hint", family.levels.every(isUnjudged) ? "? not judged" : "✓ no regression");
}

function familyFigure(result, family, colours, width) {
  const { levels } = family;
  const middles = levels.map((level, index) => index + 0.5);
  const sides = [
    ["candidate", "max_ulp"],
    ...(result.baseline ? [["baseline", "baseline_max_ulp"]] : []),
  ];
  const curves = sides.map(([role, key]) => ({
    ...sideStyle(role, colours),
    x: middles,
    // Where violations show no finite error, every result was infinite or NaN.
    y: levels.map((level) =>
      toNumber(level[key]) || !(level.violations || isUnjudged(level))
        ? Math.max(toNumber(level[key]), ULP_FLOOR)
        : null,
    ),
    hovertext: levels.map(
      (level) => `${role} ${errorSize(level[key] ?? 0)} ULP<br>${plain(levelText(family, level))}`,
    ),
    hoverinfo: "text",
    mode: "lines+markers",
  }));
  const limits = toleranceLevels(result, "max_ulp");
  const yaxis = logAxis(
    "worst finite error, ULP",
    [...curves.flatMap(({ y }) => y), ...limits.map(([, level]) => level)],
    ULP_FLOOR,
  );
  const failing = middles.filter((middle, index) => levels[index].regressions);
  const pattern = {
    shape: "/",
    fgcolor: faded(colours.unsafe, 0.45),
    bgcolor: faded(colours.unsafe, 0.07),
    size: 7,
    solidity: 0.12,
  };
  const regressions = {
    type: "bar",
    name: "regressions",
    x: failing,
    y: failing.map(() => 10 ** yaxis.range[1]),
    width: 1,
    marker: { pattern, line: { width: 0 } },
    hoverinfo: "skip",
  };
  const isLabelled = (item, index) => index % Math.ceil(levels.length / (width / 80)) === 0;
  const xaxis = {
    title: { text: plain(family.parameter), standoff: 6 },
    range: [0, levels.length],
    tickvals: middles.filter(isLabelled),
    ticktext: levels
      .filter(isLabelled)
      .map((level) => short(Number(toNumber(level.level).toPrecision(2)))),
    tickangle: 0,
  };
  return {
    data: [
      regressions,
      ...curves,
      ...limits.map(([name, level]) => levelLine(name, level, xaxis.range, colours)),
    ],
    layout: { height: 340, showlegend: true, xaxis, yaxis },
  };
}

export function familiesSection(result, signal) {
  const families = result.families.toSorted((a, b) => b.failing - a.failing);
  if (!families.length) return null;
  let chosen = families[0];
  const figure = (colours, width) => familyFigure(result, chosen, colours, width);
  const { element, redraw } = plot({
    label: "Worst error by level, for the chosen family",
    figure,
    signal,
  });
  const caption = h("div");
  const buttons = toggles(
    families.map((family) => [h("strong", family.name), levelStrip(family), onsetText(family)]),
    (index) => {
      chosen = families[index];
      const length =
        chosen.onset_length &&
        h("p.hint", `The least length tried that fails is ${count(chosen.onset_length)}.`);
      fill(caption, h("h3", chosen.name), h("p", chosen.summary), length);
      redraw();
    },
  );
  const hint =
    "Each family of rows is tried at rising levels. A tall bar is a level with regressions, a short one a level with excused violations.";
  return section(
    "Onset by family",
    hint,
    h("div.columns", h("div.families", buttons), h("div", caption, element)),
  );
}

// A comparison's figures: each trial's error beside its yardstick, and where in an output it lies.

import { short, toNumber } from "./numbers.js";
import { colourScale, faded, levelLine, logAxis, plain } from "./plot.js";

const LANE_HEIGHT = 20;
const CURVE_HEIGHT = 270;
const hasFiniteError = ({ error }) => error !== null && Number.isFinite(toNumber(error));
const isJudged = ({ outcome }) => outcome === "passed" || outcome === "regression";
// Trials that have no place among the figures, or must not be missed there.
const LANES = [
  { name: "failed", colour: "unsafe", holds: ({ outcome }) => outcome === "regression" },
  { name: "not finite", colour: "overflow", holds: (one) => one.error && !hasFiniteError(one) },
  { name: "refused", colour: "muted", holds: ({ outcome }) => outcome === "refused" },
  { name: "doubtful", colour: "muted", holds: ({ outcome }) => outcome === "doubtful" },
];

function trialText({ recipe, outcome, severity, output, error, yardstick, reason }) {
  const figures = error !== null && `error ${short(error)}, yardstick ${short(yardstick ?? "nan")}`;
  return [recipe, [outcome, severity, output].filter(Boolean).join(", "), figures, reason]
    .filter(Boolean)
    .map((line) => plain(line.replaceAll("`", "").slice(0, 120)))
    .join("<br>");
}

export function trialsFigure(given, isRatio, colours) {
  const trials = given.map((trial, index) => ({ ...trial, number: index + 1 }));
  const drawn = trials.filter((trial) => isJudged(trial) && hasFiniteError(trial));
  const yardstickOf = (trial) => toNumber(trial.yardstick);
  const errorOf = (trial) =>
    toNumber(trial.error) && toNumber(trial.error) / (isRatio ? yardstickOf(trial) : 1);
  const values = [...drawn.map(errorOf), ...(isRatio ? [1] : drawn.map(yardstickOf))];
  // An error under a hundredth of the least yardstick would only squeeze the rest.
  const least = isRatio ? 1 : drawn.reduce((low, one) => Math.min(low, yardstickOf(one) || low), 1);
  const floor = 10 ** (Math.floor(Math.log10(least)) - 2);
  const yaxis = logAxis(isRatio ? "RMS error, in yardsticks" : "RMS error", values, floor);
  const marks = (name, own, levelOf, marker) => ({
    name,
    x: own.map(({ number }) => number),
    y: own.map(levelOf),
    hovertext: own.map(trialText),
    hoverinfo: "text",
    mode: "markers",
    marker,
  });
  const onAxis = (levelOf) => (trial) =>
    Math.min(Math.max(levelOf(trial), floor), 10 ** yaxis.range[1]);
  const errors = (name, outcome, marker) =>
    marks(
      name,
      drawn.filter((trial) => trial.outcome === outcome),
      onAxis(errorOf),
      marker,
    );
  const tick = (symbol, color, size) => ({ symbol, size, line: { color, width: 2 } });
  const span = [0, trials.length + 1];
  const lanes = LANES.filter(({ holds }) => trials.some(holds));
  const lanesHeight = lanes.length && LANE_HEIGHT * (lanes.length + 0.5);
  const share = lanesHeight / (lanesHeight + CURVE_HEIGHT);
  return {
    data: [
      isRatio
        ? levelLine("yardstick", 1, span, colours)
        : marks("yardstick", drawn, onAxis(yardstickOf), tick("line-ew", colours.baseline, 7)),
      errors("error, passed", "passed", { color: colours.candidate, size: 5 }),
      errors("error, failed", "regression", { color: colours.unsafe, size: 8, symbol: "x" }),
      ...lanes.map(({ name, colour, holds }, row) => ({
        ...marks(name, trials.filter(holds), () => row, tick("line-ns", colours[colour], 9)),
        yaxis: "y2",
        showlegend: false,
      })),
      // Plotly draws an axis only if a trace uses it.
      { x: [], y: [], yaxis: "y2", showlegend: false },
    ],
    layout: {
      height: CURVE_HEIGHT + lanesHeight + 85,
      showlegend: true,
      hovermode: "closest",
      xaxis: { title: { text: "trial", standoff: 6 }, range: span, anchor: "y2", fixedrange: true },
      yaxis: { ...yaxis, domain: [share + 0.01, 1] },
      yaxis2: {
        domain: [0, Math.max(share, 0.001)],
        range: [lanes.length - 0.3, -0.7],
        tickvals: lanes.map((lane, row) => row),
        ticktext: lanes.map(({ name }) => name),
        fixedrange: true,
      },
    },
  };
}

/** Tiles that are not finite have a colour of their own, and are crossed. */
export function errorMap({ rows, columns, ratios }, colours) {
  const tiles = ratios.map((row) => row.map(toNumber));
  const scale = logAxis("yardsticks", [...tiles.flat(), 10], 0.1);
  // An axis counts elements, and a tile lies around its own.
  const [dx, dy] = [columns / tiles[0].length, rows / tiles.length];
  const [x0, y0] = [(dx - 1) / 2, (dy - 1) / 2];
  const layer = (name, valueOf) => ({
    type: "heatmap",
    name,
    z: tiles.map((row) => row.map(valueOf)),
    hovertext: ratios.map((row) => row.map((ratio) => `${short(ratio)} yardsticks`)),
    hoverinfo: "text",
    hoverongaps: false,
    ...{ x0, y0, dx, dy },
  });
  const finite = {
    ...layer("error", (ratio) => (ratio < Infinity ? Math.log10(Math.max(ratio, 0.1)) : null)),
    ...colourScale("yardsticks", scale, colours),
  };
  const places = tiles.flatMap((row, y) =>
    row.flatMap((ratio, x) => (ratio < Infinity ? [] : [[x0 + x * dx, y0 + y * dy]])),
  );
  const lost = {
    ...layer("not finite", (ratio) => (ratio < Infinity ? null : 1)),
    colorscale: [0, 1].map((end) => [end, faded(colours.unsafe, 0.3)]),
    showscale: false,
  };
  const crosses = {
    name: "infinite or NaN",
    x: places.map(([x]) => x),
    y: places.map(([, y]) => y),
    mode: "markers",
    marker: {
      symbol: "x-thin",
      size: tiles.flat().length < 200 ? 10 : 4,
      line: { color: colours.unsafe, width: 1 },
    },
    hoverinfo: "skip",
  };
  const axis = (text, size, range) => ({
    title: { text, standoff: 6 },
    range,
    dtick: size < 8 ? 1 : undefined,
    showgrid: false,
    fixedrange: true,
  });
  return {
    data: places.length ? [finite, lost, crosses] : [finite],
    layout: {
      height: 340,
      showlegend: places.length > 0,
      xaxis: axis("index on the last axis", columns, [-0.5, columns - 0.5]),
      yaxis: axis("row, over the other axes", rows, [rows - 0.5, -0.5]),
    },
  };
}

// One side's error over two variables. Failures are hatched, so they show without colour.

import { binText, hasFiniteError, runsOf } from "./bin-axis.js";
import { toNumber } from "./numbers.js";
import { colourScale, faded, logAxis, ULP_FLOOR } from "./plot.js";
import { rolesOf } from "./vocabulary.js";
import { witnessMarks } from "./witness-marks.js";

// Pixels that the axes, the scale and the legend take.
const [FRAME_WIDTH, FRAME_HEIGHT] = [130, 120];

// A bin takes the first of these that it has.
const MARKS = [
  { name: "NaN", shape: "x", colour: "nan", count: (bin, role) => bin[role].nan },
  { name: "overflow", shape: "/", colour: "overflow", count: (bin, role) => bin[role].overflow },
  {
    name: "regression",
    shape: "+",
    colour: "unsafe",
    count: (bin, role) => role === "candidate" && bin.regressions,
  },
  {
    name: "over tolerance",
    shape: ".",
    colour: "baseline",
    count: (bin, role) => bin[role].violations,
  },
  { name: "undecided", shape: "|", colour: "muted", count: (bin) => bin.undecided },
  { name: "undefined", shape: "-", colour: "muted", count: (bin) => bin.undefined === bin.inputs },
];

function hatching(bins, role, colours) {
  const marked = Map.groupBy(bins, (bin) => MARKS.find((mark) => mark.count(bin, role)));
  return MARKS.filter((mark) => marked.has(mark)).map((mark) => {
    const rows = [...Map.groupBy(marked.get(mark), (bin) => bin.row)];
    const runs = rows.flatMap(([row, own]) =>
      runsOf(own.map((bin) => bin.column)).map((run) => [row, ...run]),
    );
    const colour = colours[mark.colour];
    // Finite errors lie on the darkest boxes, where only a light mark shows.
    const inks = ".+".includes(mark.shape)
      ? { fgcolor: colours.card, bgcolor: faded(colour, 0.6), solidity: 0.12 }
      : { fgcolor: colour, bgcolor: faded(colour, 0.18) };
    const pattern = { shape: mark.shape, fgopacity: 1, size: 6, solidity: 0.25, ...inks };
    return {
      type: "bar",
      orientation: "h",
      name: mark.name,
      y: runs.map(([row]) => row + 0.5),
      base: runs.map(([, start]) => start),
      x: runs.map(([, , length]) => length),
      width: 1,
      marker: { pattern, line: { width: 0 } },
      hoverinfo: "skip",
    };
  });
}

/** A line around the boxes that hold a regression, since another mark may cover theirs. */
function regressionOutline(bins, colours) {
  const regressing = bins.filter((bin) => bin.regressions);
  const inside = new Set(regressing.map(({ column, row }) => `${column} ${row}`));
  const sides = regressing.flatMap(({ column: x, row: y }) =>
    [0, 1].flatMap((far) => [
      !inside.has(`${x + 2 * far - 1} ${y}`) && { x: [x + far, x + far], y: [y, y + 1] },
      !inside.has(`${x} ${y + 2 * far - 1}`) && { x: [x, x + 1], y: [y + far, y + far] },
    ]),
  );
  const along = (axis) => sides.filter(Boolean).flatMap((side) => [...side[axis], null]);
  const line = { color: colours.unsafe, width: 1.5 };
  return {
    name: "edge of the regressions",
    x: along("x"),
    y: along("y"),
    mode: "lines",
    line,
    hoverinfo: "skip",
  };
}

function witnessTraces(result, [across, up], colours, width, height) {
  const placeOf = ({ inputs }) => {
    const [x, y] = [across, up].map((axis) => axis.positionOf(toNumber(inputs[axis.name])));
    return { x, y, pixelY: ((height - FRAME_HEIGHT) * y) / up.size };
  };
  return witnessMarks(
    result.witnesses,
    placeOf,
    { width: width - FRAME_WIDTH, size: across.size },
    colours,
  );
}

export function heatMap(result, [across, up], role, colours, width) {
  const { variables } = result.profile;
  const bins = result.profile.bins.map((bin) => ({
    ...bin,
    column: across.slots[bin.index[0]],
    row: up.slots[bin.index[1]],
  }));
  // Both sides share a scale, so that they can be compared.
  const errors = bins.flatMap((bin) => rolesOf(bin).map((role) => toNumber(bin[role].max_ulp)));
  const scale = logAxis("ULP", errors, ULP_FLOOR);
  const grid = () => Array.from({ length: up.size }, () => Array(across.size).fill(null));
  const [z, hovertext] = [grid(), grid()];
  for (const bin of bins) {
    const { column, row } = bin;
    hovertext[row][column] = binText(bin, variables);
    if (hasFiniteError(bin, role))
      z[row][column] = Math.log10(Math.max(toNumber(bin[role].max_ulp), ULP_FLOOR));
  }
  const map = {
    type: "heatmap",
    name: role,
    z,
    hovertext,
    hoverinfo: "text",
    x0: 0.5,
    y0: 0.5,
    ...colourScale("ULP", scale, colours),
  };
  // Plotly offers box selection only where some trace has points to select.
  const selectable = {
    x: [0],
    y: [0],
    mode: "markers",
    marker: { opacity: 0 },
    hoverinfo: "skip",
    showlegend: false,
  };
  const height = Math.min(width, 500);
  const failures =
    role === "candidate"
      ? [
          regressionOutline(bins, colours),
          ...witnessTraces(result, [across, up], colours, width, height),
        ]
      : [];
  return {
    data: [map, ...hatching(bins, role, colours), ...failures, selectable],
    layout: {
      height,
      margin: { l: 8, r: 8, t: 64, b: 8 },
      barmode: "overlay",
      showlegend: true,
      xaxis: { ...across.layout(width / 80), showgrid: false },
      yaxis: { ...up.layout(height / 45), showgrid: false },
    },
  };
}

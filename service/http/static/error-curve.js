// Error against input for one variable, over labelled lanes that show where each failure lies.

import { binText, hasFiniteError, runsOf } from "./bin-axis.js";
import { short, toNumber } from "./numbers.js";
import { faded, levelLine, logAxis, sideStyle, ULP_FLOOR } from "./plot.js";
import { FORMATS } from "./schema.js";
import { rolesOf } from "./vocabulary.js";
import { witnessMarks } from "./witness-marks.js";

const LANE_HEIGHT = 17;
const CURVE_HEIGHT = 270;
const AXIS_WIDTH = 130;
// `shaded` lanes are also tinted across the curves.
const LANES = [
  { name: "regression", colour: "unsafe", count: (bin) => bin.regressions },
  { name: "violation", colour: "candidate", count: (bin) => bin.candidate.violations },
  { name: "overflow", colour: "overflow", shaded: true, count: (bin) => bin.candidate.overflow },
  { name: "NaN", colour: "nan", shaded: true, count: (bin) => bin.candidate.nan },
  { name: "baseline violation", colour: "baseline", count: (bin) => bin.baseline?.violations },
  {
    name: "baseline inf/NaN",
    colour: "baseline",
    count: (bin) => bin.baseline && bin.baseline.overflow + bin.baseline.nan,
  },
  { name: "undefined", colour: "muted", count: (bin) => bin.undefined },
  { name: "undecided", colour: "muted", count: (bin) => bin.undecided },
  { name: "partly left out", colour: "muted", count: (bin) => bin.excluded },
];

/** [label, level] of each term of the tolerance that is a level in this measure. */
export function toleranceLevels({ tolerance, output_dtype: output }, measure) {
  const [ulp, rtol, atol] = [tolerance.ulp, tolerance.rtol, tolerance.atol].map(toNumber);
  if (measure !== "max_ulp") return atol ? [[`tolerance: atol ${short(atol)}`, atol]] : [];
  // A normal value spans 2^(p-1) to 2^p of its ulps.
  const least = rtol * 2 ** (FORMATS[output].precision - 1);
  return [
    [`tolerance: ${short(ulp)} ULP`, ulp],
    [`tolerance: rtol ${short(rtol)} (${short(least, 2)}–${short(2 * least, 2)} ULP)`, least],
  ].filter(([, level]) => level > 0);
}

/**
 * A level step for each bin, broken where no input has a finite error. A bin that was judged only
 * at some of its inputs, because they are given points or a precondition left some out, is a dot.
 */
function errorTraces(bins, axis, levelOf, isGiven) {
  const slotOf = (bin) => bin && axis.slots[bin.index[0]];
  const { whole = [], partial = [] } = Object.groupBy(bins, (bin) =>
    isGiven || bin.excluded ? "partial" : "whole",
  );
  const corners = whole.flatMap((bin, index) => [
    ...(slotOf(whole[index - 1]) < slotOf(bin) - 1 ? [[null, null]] : []),
    [slotOf(bin), levelOf(bin)],
    [slotOf(bin) + 1, levelOf(bin)],
  ]);
  return [
    { x: corners.map(([x]) => x), y: corners.map(([, y]) => y), mode: "lines" },
    { x: partial.map((bin) => slotOf(bin) + 0.5), y: partial.map(levelOf), mode: "markers" },
  ].filter(({ x }) => x.length);
}

/** An error that is not finite stands at the top. */
function witnessTraces(result, axis, isUlp, [floor, bottom, top], colours, width) {
  const placeOf = ({ inputs, ulp_error: ulps, candidate, reference }) => {
    const absolute = Math.abs(toNumber(candidate) - toNumber(reference));
    const error = isUlp || ulps === "inf" ? toNumber(ulps) : absolute;
    const y = Math.max(error < 10 ** top ? error : 10 ** top, floor);
    const pixelY = (CURVE_HEIGHT * Math.log10(y)) / (top - bottom);
    return { x: axis.positionOf(toNumber(inputs[axis.name])), y, pixelY };
  };
  return witnessMarks(result.witnesses, placeOf, { width, size: axis.size }, colours);
}

function laneMarks(lanes, colours, binWidth) {
  const box = ([start, length], placement) => ({
    type: "rect",
    x0: start,
    x1: start + length,
    layer: "below",
    ...placement,
  });
  return lanes.flatMap((lane, row) => {
    const colour = colours[lane.colour];
    const bar = {
      layer: "above",
      yref: "y2",
      y0: row - 0.3,
      y1: row + 0.3,
      fillcolor: colour,
      line: { color: colour, width: 1 },
    };
    const shade = {
      yref: "y domain",
      y0: 0,
      y1: 1,
      fillcolor: faded(colour, 0.14),
      line: { width: 0 },
    };
    // A region is named where the name fits in it.
    const label = ([, length]) => ({
      text: length * binWidth > 60 ? lane.name : "",
      font: { color: colour },
    });
    const shades = lane.shaded
      ? lane.runs.map((run) => box(run, { ...shade, label: label(run) }))
      : [];
    return [...lane.runs.map((run) => box(run, bar)), ...shades];
  });
}

/** `measure` is `max_ulp` or `max_abs_error`. `isGiven` says that the inputs are given points. */
export function errorCurve(result, axis, { measure, isGiven }, colours, width) {
  const areaWidth = width - AXIS_WIDTH;
  const { bins, variables } = result.profile;
  const isUlp = measure === "max_ulp";
  const roles = rolesOf(result);
  const levels = toleranceLevels(result, measure);
  const values = [
    ...roles.flatMap((role) => bins.map((bin) => toNumber(bin[role][measure]))),
    ...levels.map(([, level]) => level),
  ];
  const leastShown = Math.min(
    isUlp ? ULP_FLOOR : 1,
    ...(isUlp ? levels.map(([, level]) => level) : values.filter(Boolean)),
  );
  // An error far under the least subnormal would only squeeze the rest of the curve.
  const { minExponent, precision } = FORMATS[result.output_dtype];
  const leastError = isUlp || !precision ? 0 : 2 ** (minExponent - precision);
  const floor = 10 ** Math.floor(Math.log10(Math.max(leastShown, leastError)));
  const yaxis = logAxis(isUlp ? "worst error, ULP" : "worst absolute error", values, floor);
  const lanes = LANES.map((lane) => ({
    ...lane,
    runs: runsOf(bins.filter(lane.count).map((bin) => axis.slots[bin.index[0]])),
  })).filter((lane) => lane.runs.length);
  const lanesHeight = lanes.length && LANE_HEIGHT * (lanes.length + 0.5);
  const share = lanesHeight / (lanesHeight + CURVE_HEIGHT);
  const hover = {
    x: bins.map((bin) => axis.slots[bin.index[0]] + 0.5),
    y: bins.map((bin) => Math.max(toNumber(bin.candidate[measure]), floor)),
    hovertext: bins.map((bin) => binText(bin, variables)),
    hoverinfo: "text",
    mode: "markers",
    marker: { color: "transparent" },
    showlegend: false,
  };
  const levelOf = (role) => (bin) =>
    hasFiniteError(bin, role) ? Math.max(toNumber(bin[role][measure]), floor) : null;
  const laneLabel = ({ name }) => (width < 500 ? name.replace("baseline", "base.") : name);
  return {
    data: [
      ...roles.flatMap((role) =>
        errorTraces(bins, axis, levelOf(role), isGiven).map((trace, index) => ({
          ...trace,
          ...sideStyle(role, colours),
          legendgroup: role,
          showlegend: index === 0,
          hoverinfo: "skip",
        })),
      ),
      ...levels.map(([name, level]) => levelLine(name, level, [0, axis.size], colours)),
      ...witnessTraces(result, axis, isUlp, [floor, ...yaxis.range], colours, areaWidth),
      hover,
      // Plotly draws an axis only if a trace uses it.
      { x: [], y: [], yaxis: "y2", showlegend: false },
    ],
    layout: {
      height: CURVE_HEIGHT + lanesHeight + 85,
      showlegend: true,
      hovermode: "x unified",
      selectdirection: "h",
      shapes: laneMarks(lanes, colours, areaWidth / axis.size),
      xaxis: {
        ...axis.layout(width / 70),
        anchor: "y2",
        unifiedhovertitle: { text: " " },
        spikecolor: colours.muted,
        spikethickness: 1,
      },
      yaxis: { ...yaxis, domain: [share + 0.01, 1] },
      yaxis2: {
        domain: [0, Math.max(share, 0.001)],
        range: [lanes.length - 0.3, -0.7],
        tickvals: lanes.map((lane, row) => row),
        ticktext: lanes.map(laneLabel),
        fixedrange: true,
      },
    },
  };
}

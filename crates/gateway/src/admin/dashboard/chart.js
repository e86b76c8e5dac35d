// Line charts of the timeline.

import { formatTime, h } from "./dom.js";

/** @typedef {{ time: number } & Record<string, number | null>} Sample */
/** @typedef {[x: number, value: number]} Point */
/** @typedef {[key: string, label: string, colorClass: string]} Line */

const MAX_POINTS = 300;

/** A longer time without a sample is a gap in the line: the gateway was not running. */
const MAX_SAMPLE_GAP_SECONDS = 3;

/**
 * Downsamples to the maximum of each time bucket, so that a short spike is not averaged away.
 * @param {Sample[]} samples
 * @param {string} key
 * @param {number} start
 * @param {number} spanSeconds
 * @returns {Point[][]} The runs of points between gaps.
 */
function downsamplePeaks(samples, key, start, spanSeconds) {
  const bucketSeconds = Math.ceil(spanSeconds / MAX_POINTS);
  /** @type {Map<number, number>[]} */
  const runs = [];
  let previousTime = -Infinity;
  for (const { time, [key]: value } of samples) {
    const bucketStart = time - (time % bucketSeconds);
    if (value === null || bucketStart < start) continue;
    if (time - previousTime > MAX_SAMPLE_GAP_SECONDS) runs.push(new Map());
    previousTime = time;
    const maxByBucket = runs[runs.length - 1];
    maxByBucket.set(bucketStart, Math.max(value, maxByBucket.get(bucketStart) ?? 0));
  }
  return runs.map((run) => [...run].map(([time, value]) => [(100 * (time - start)) / spanSeconds, value]));
}

/** @param {number} value */
function roundUpAxis(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * ([1, 2, 3, 4, 6, 8].find((multiple) => multiple * unit >= value) ?? 10);
}

/**
 * @param {string} title
 * @param {Line[]} lines
 * @param {Sample[]} samples
 * @param {number} maxSpanSeconds
 * @param {(value: number | null | undefined) => string} format
 */
export function renderChart(title, lines, samples, maxSpanSeconds, format) {
  const latestSample = samples.at(-1);
  const end = latestSample?.time ?? Date.now() / 1000;
  const spanSeconds = Math.min(maxSpanSeconds, Math.max(20, end - (samples[0]?.time ?? end)));
  const series = lines.map(([key]) => downsamplePeaks(samples, key, end - spanSeconds, spanSeconds));
  const axisMax = roundUpAxis(Math.max(1, ...series.flat(2).map(([, value]) => value * 1.05)));
  /** @type {(points: Point[]) => string} */
  const formatLine = (points) =>
    `M${points.map(([x, value]) => `${x.toFixed(2)} ${(100 - (100 * value) / axisMax).toFixed(2)}`).join("L")}`;
  const paths = series.flatMap((runs, index) => {
    // An all-zero series would only hide the others.
    if (!runs.flat().some(([, value]) => value > 0)) return [];
    const [, , colorClass] = lines[index];
    return [
      h(`path.area.${colorClass}`, { d: runs.map((run) => `${formatLine(run)}V100H${run[0][0]}Z`).join("") }),
      h(`path.line.${colorClass}`, { d: runs.map((run) => `${formatLine(run)}h0`).join("") }),
    ];
  });
  const legend = lines.map(([key, label, colorClass]) =>
    h(`li.${colorClass}`, {}, h("b", {}, format(latestSample?.[key])), h("span", {}, label)),
  );
  return h(
    "figure.card",
    {},
    h("figcaption", {}, h("h2", {}, title), h("ul.legend", {}, legend)),
    h(
      "div.plot",
      {},
      h(
        "div.scale",
        {},
        [axisMax, axisMax / 2, 0].map((value) => h("span", {}, format(value))),
      ),
      h(
        "svg",
        {
          viewBox: "0 0 100 100",
          preserveAspectRatio: "none",
          role: "img",
          "aria-label": `${title} over time`,
        },
        h("path.grid", { d: "M0 0H100M0 50H100M0 100H100" }),
        paths,
      ),
      h(
        "div.times",
        {},
        h("span", {}, formatTime(1000 * (end - spanSeconds))),
        h("span", {}, formatTime(1000 * end)),
      ),
    ),
  );
}

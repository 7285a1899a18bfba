// Works out what Grafana's panels would show, with Grafana's own packages.
//
// Standard input: a JSON list of {panel, results}, with Prometheus's instant result for each query.
// Standard output: for each panel, the rows of a table, or its values with their names and colours.
// NODE_PATH must be the node_modules that `serve grafana_data` installs.
//
// Grafana's packages turn frames into tables, and apply transformations, field settings, reducers,
// units, mappings and thresholds. Two steps are in Grafana's server and application, not in a
// package, and are written here: making frames from a result, and listing the field settings.
const fs = require("node:fs");
const Module = require("node:module");
const path = require("node:path");
const grafana = require("@grafana/data");
const { lastValueFrom } = require("rxjs");

// The data source imports the running application, but uses it only for exemplars' links.
const load = Module._load;
Module._load = (name, ...rest) => (name === "@grafana/runtime" ? {} : load(name, ...rest));
const { transformV2 } = require(
  path.join(process.env.NODE_PATH, "../prometheus/dist/cjs/result_transformer.cjs"),
);
// Transformations and units look for these parts of a browser.
globalThis.window = {};
globalThis.navigator ??= { languages: ["en-US"] };

const theme = grafana.createTheme();
const COLOURS = ["text", "green", "blue", "yellow", "orange", "red", "dark-red", "purple"];

grafana.standardTransformersRegistry.setInit(() => {
  const transformers = new Map(Object.values(grafana.standardTransformers).map((t) => [t.id, t]));
  return [...transformers].map(([id, each]) => ({ id, name: id, transformation: () => each }));
});

function setting(id, process, shouldApply = () => true) {
  const isCustom = id.startsWith("custom.");
  return { id, name: id, path: id.replace("custom.", ""), isCustom, process, shouldApply };
}
const isNumber = (field) => field.type === grafana.FieldType.number;
const fieldConfigRegistry = new grafana.FieldConfigOptionsRegistry(() => [
  setting("unit", grafana.stringOverrideProcessor), // for text fields too
  setting("min", grafana.numberOverrideProcessor, isNumber),
  setting("decimals", grafana.numberOverrideProcessor, isNumber),
  setting("color", grafana.identityOverrideProcessor),
  setting("noValue", grafana.stringOverrideProcessor),
  setting("mappings", grafana.valueMappingsOverrideProcessor, (field) => field.type !== "time"),
  setting("thresholds", grafana.thresholdsOverrideProcessor),
  setting("custom.lineStyle", grafana.identityOverrideProcessor),
]);

/** One frame for each series, or one without fields if there is no series. */
function framesOf(target, result) {
  if (result.length === 0) return [{ refId: target.refId, fields: [], length: 0 }];
  return result.map(({ metric, value: [time, value] }) => {
    const legend = target.legendFormat.replace(/{{(\w+)}}/g, (_, label) => metric[label] ?? "");
    const values = {
      name: metric.__name__ ?? "Value",
      type: "number",
      labels: metric,
      config: legend ? { displayNameFromDS: legend } : {},
      values: [Number(value.replace("Inf", "Infinity"))],
    };
    const times = { name: "Time", type: "time", config: {}, values: [time * 1000] };
    return { refId: target.refId, fields: [times, values], length: 1 };
  });
}

function shown(name, display) {
  const hex = (colour) => grafana.colorManipulator.asHexString(colour).toLowerCase();
  const isShown = (each) => hex(theme.visualization.getColorByName(each)) === hex(display.color);
  const colour = COLOURS.find(isShown);
  return { name, text: grafana.formattedValueToString(display), colour };
}

function tableRows(frames) {
  const [frame] = frames;
  const names = frame.fields.map((field) => grafana.getFieldDisplayName(field, frame, frames));
  const cell = (field, row) => grafana.formattedValueToString(field.display(field.values[row]));
  return Array.from({ length: frame.length }, (_, row) =>
    Object.fromEntries(frame.fields.map((field, column) => [names[column], cell(field, row)])),
  );
}

async function show({ panel, results }) {
  const data = panel.targets.flatMap((target, n) => framesOf(target, results[n]));
  const queried = transformV2({ data }, { targets: panel.targets, app: "dashboard" }, {}).data;
  const transformed = await lastValueFrom(
    grafana.transformDataFrame(panel.transformations ?? [], queried),
  );
  const context = { fieldConfig: panel.fieldConfig, theme, replaceVariables: (text) => text };
  const frames = grafana.applyFieldOverrides({ ...context, data: transformed, fieldConfigRegistry });
  if (panel.type === "table") return frames.length ? tableRows(frames) : [];
  if (panel.type === "stat") {
    const reduceOptions = panel.options.reduceOptions ?? { calcs: [] };
    const values = grafana.getFieldDisplayValues({ ...context, data: frames, reduceOptions });
    return values.map(({ display }) => shown(display.title, display));
  }
  return frames.flatMap((frame) =>
    frame.fields.filter(isNumber).map((field) => ({
      ...shown(grafana.getFieldDisplayName(field, frame, frames), field.display(field.values[0])),
      dashed: field.config.custom?.lineStyle?.fill === "dash",
    })),
  );
}

Promise.all(JSON.parse(fs.readFileSync(0, "utf8")).map(show)).then((panels) =>
  console.log(JSON.stringify(panels)),
);

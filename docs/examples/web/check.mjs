// Trains the module in `pkg` under Node, which has no WebGPU, and checks its accuracy.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";

import { Classifier, initSync } from "./pkg/web.js";

initSync({ module: readFileSync(new URL("pkg/web_bg.wasm", import.meta.url)) });
const classifier = await Classifier.create();
assert.equal(classifier.backend, "WebAssembly");
let accuracy = 0;
for (let epoch = 0; epoch < 10; epoch++) accuracy = await classifier.trainEpoch(epoch);
console.log(`test accuracy ${accuracy.toFixed(3)}`);
assert.ok(accuracy >= 0.95);

const verticalStroke = Float32Array.from({ length: 64 }, (_, pixel) => ([3, 4].includes(pixel % 8) ? 16 : 0));
const probabilities = await classifier.classify(verticalStroke);
assert.equal(probabilities.indexOf(Math.max(...probabilities)), 1);
await assert.rejects(classifier.classify(new Float32Array(65)), /65/);

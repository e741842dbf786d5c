import initialize, { Classifier } from "./pkg/web.js";

const EPOCHS = 40;
/** The data set's digits are eight pixels tall, and at most six wide. */
const [DIGIT_HEIGHT, DIGIT_WIDTH] = [8, 6];

const [status, answer, canvas] = ["#status", "#answer", "canvas"].map((name) => document.querySelector(name));
const meters = Array.from({ length: 10 }, (_, digit) => {
  const label = document.querySelector("#probabilities").appendChild(document.createElement("label"));
  label.append(`${digit} `);
  return label.appendChild(document.createElement("meter"));
});
/** @type {number[][][]} The points of each stroke. */
let strokes = [];
/** @type {Promise<unknown>} */
let lastTask = Promise.resolve();
let isPredictionQueued = false;

/**
 * @param {CanvasRenderingContext2D} context
 * @param {(point: number[]) => number[]} transform
 * @param {number} lineWidth
 */
function drawStrokes(context, transform, lineWidth) {
  context.reset();
  Object.assign(context, { lineWidth, lineCap: "round", lineJoin: "round" });
  for (const stroke of strokes) {
    context.moveTo(...transform(stroke[0]));
    stroke.forEach((point) => context.lineTo(...transform(point)));
  }
  context.stroke();
}

/**
 * Preprocesses the drawing like the data set: scales it to a 32 x 32 bitmap and sums 4 x 4 blocks.
 * @returns {number[]}
 */
function rasterizeDrawing() {
  const [[left, right], [top, bottom]] = [0, 1].map((axis) => {
    const coordinates = strokes.flat().map((point) => point[axis]);
    return [Math.min(...coordinates), Math.max(...coordinates)];
  });
  const lineWidth = 5.5;
  const scaleY = (4 * DIGIT_HEIGHT - lineWidth) / Math.max(bottom - top, 1);
  const scaleX = Math.min(scaleY, (4 * DIGIT_WIDTH - lineWidth) / Math.max(right - left, 1));
  const context = new OffscreenCanvas(32, 32).getContext("2d");
  drawStrokes(context, ([x, y]) => [16 + (x - (left + right) / 2) * scaleX, 16 + (y - (top + bottom) / 2) * scaleY], lineWidth);
  const [rgba, counts] = [context.getImageData(0, 0, 32, 32).data, Array(64).fill(0)];
  for (let pixelIndex = 0; pixelIndex < 32 * 32; pixelIndex++) counts[(pixelIndex >> 7) * 8 + (pixelIndex % 32 >> 2)] += rgba[4 * pixelIndex + 3] / 255;
  return counts;
}

/** @param {Error} error */
function showError(error) {
  status.textContent = `Error: ${error.message}`;
}

/**
 * Runs `task` after the earlier ones, because the classifier takes one call at a time.
 * @template T
 * @param {() => Promise<T>} task
 * @returns {Promise<T>}
 */
function enqueueTask(task) {
  const result = lastTask.then(task);
  lastTask = result.catch(showError);
  return result;
}

/** @param {Classifier} classifier */
function requestPrediction(classifier) {
  drawStrokes(canvas.getContext("2d"), (point) => point, 16);
  if (isPredictionQueued) return;
  isPredictionQueued = true;
  enqueueTask(() => renderPrediction(classifier));
}

/** @param {Classifier} classifier */
async function renderPrediction(classifier) {
  isPredictionQueued = false;
  const probabilities = strokes.length ? await classifier.classify(Float32Array.from(rasterizeDrawing())) : Array(10).fill(0);
  meters.forEach((meter, digit) => (meter.value = probabilities[digit]));
  answer.value = strokes.length ? `That is a ${probabilities.indexOf(Math.max(...probabilities))}` : "Draw a digit";
}

try {
  await initialize();
  const classifier = await Classifier.create();
  canvas.onpointerdown = canvas.onpointermove = (event) => {
    if (event.type === "pointerdown") {
      canvas.setPointerCapture(event.pointerId);
      strokes.push([]);
    }
    if (!canvas.hasPointerCapture(event.pointerId)) return;
    strokes.at(-1).push([event.offsetX, event.offsetY]);
    requestPrediction(classifier);
  };
  document.querySelector("button").onclick = () => {
    strokes = [];
    requestPrediction(classifier);
  };
  for (let epoch = 0; epoch < EPOCHS; epoch++) {
    const accuracy = (100 * (await enqueueTask(() => classifier.trainEpoch(epoch)))).toFixed(1);
    status.textContent = `Epoch ${epoch + 1} of ${EPOCHS} on ${classifier.backend}: test accuracy ${accuracy}%`;
    requestPrediction(classifier);
    await new Promise((resolve) => setTimeout(resolve));
  }
} catch (error) {
  showError(error);
}

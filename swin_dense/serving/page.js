// A photo is predicted once, at a low threshold. Moving the slider only draws it again.

const element = (id) => document.getElementById(id);
const canvas = document.querySelector("canvas");
const context = canvas.getContext("2d");
const slider = element("threshold");
const LEAST_SIDE = 900; // A small photo is enlarged, so that lines and names stay sharp.

let model; // what GET /model says
let show; // draws the current result at a threshold, and returns the rows of its table
let photo;
let request;
let hasMoved = false;

async function ask(path, options = {}) {
  const token = element("token").value.trim();
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(path, { ...options, headers });
  const answer = await response.json().catch(() => ({ detail: response.statusText }));
  if (!response.ok) throw Object.assign(new Error(answer.detail), { status: response.status });
  return answer;
}

function say(text, isError = false) {
  element("status").textContent = text;
  element("status").className = isError ? "error" : "";
}

async function loadImage(source) {
  const image = Object.assign(new Image(), { src: source });
  await image.decode();
  return image;
}

async function greyValues(source) {
  const image = await loadImage(source);
  const scratch = new OffscreenCanvas(image.width, image.height).getContext("2d");
  scratch.drawImage(image, 0, 0);
  return scratch.getImageData(0, 0, image.width, image.height).data.filter((_, i) => i % 4 == 0);
}

const rgbOf = (index) => model.colours[index % model.colours.length];
const colourOf = (index) => `rgb(${rgbOf(index)})`;
const percent = (share) => `${(100 * share).toFixed(1)}%`;

function detections(answer) {
  const scale = canvas.width / answer.width;
  const objects = answer.detections.map((object, rank) => ({
    ...object,
    colour: colourOf(model.classes.length > 1 ? object.label : rank),
    outline: new Path2D((answer.outlines[rank] ?? []).map((ring) => `M${ring}Z`).join("")),
  }));
  return (threshold) => {
    // Until the slider is moved, a model with a threshold for each class goes by those.
    const own = hasMoved ? {} : Object(model.score_thr);
    const shown = objects.filter((each) => each.score >= (Object.hasOwn(own, each.class) ? own[each.class] : threshold));
    const size = Math.max(canvas.width, canvas.height) / 60;
    context.setTransform(scale, 0, 0, scale, 0, 0);
    context.lineWidth = size / 8 / scale;
    for (const { box: [x0, y0, x1, y1], colour, outline } of shown.toReversed()) {
      context.fillStyle = context.strokeStyle = colour;
      context.globalAlpha = 0.35;
      context.fill(outline, "evenodd");
      context.globalAlpha = 1;
      context.strokeRect(x0, y0, x1 - x0, y1 - y0);
    }
    context.resetTransform();
    context.font = `${size}px system-ui, sans-serif`;
    // With many objects, the names would hide what they name.
    for (const object of shown.length > 30 ? [] : shown.toReversed()) {
      const text = `${object.class} ${object.score.toFixed(2)}`;
      const width = context.measureText(text).width + size / 2;
      const x = Math.max(0, Math.min(object.box[0] * scale, canvas.width - width));
      const y = Math.max(0, object.box[1] * scale - 1.3 * size);
      context.fillStyle = object.colour;
      context.fillRect(x, y, width, 1.3 * size);
      context.fillStyle = "#000";
      context.fillText(text, x + size / 4, y + size);
    }
    const classes = Map.groupBy(shown, (object) => object.label);
    return [...classes].map(([label, all]) => [all[0].colour, model.classes[label], all.length]);
  };
}

async function regions(answer) {
  const [low, high, confidence] = await Promise.all([answer.low, answer.high, answer.confidence].map(greyValues));
  const paint = new ImageData(photo.width, photo.height);
  const layer = new OffscreenCanvas(photo.width, photo.height);
  return (threshold) => {
    const counts = model.classes.map(() => 0);
    paint.data.fill(0);
    for (let i = 0; i < low.length; i++) {
      const label = low[i] + 256 * high[i];
      if (label >= counts.length || confidence[i] < 255 * threshold) continue;
      counts[label]++;
      paint.data.set(rgbOf(label), 4 * i);
      paint.data[4 * i + 3] = 130;
    }
    layer.getContext("2d").putImageData(paint, 0, 0);
    context.drawImage(layer, 0, 0, canvas.width, canvas.height);
    const present = [...counts.entries()].filter(([, count]) => count).sort((a, b) => b[1] - a[1]);
    return present.map(([label, n]) => [colourOf(label), model.classes[label], percent(n / low.length)]);
  };
}

function classes(answer) {
  return (threshold) =>
    answer.top
      .filter((each) => each.score >= threshold)
      .map((each) => [colourOf(each.label), each.class, percent(each.score)]);
}

function draw() {
  const threshold = slider.valueAsNumber;
  const byClass = !hasMoved && model.score_thr instanceof Object;
  element("value").textContent = byClass ? "by class" : threshold;
  context.drawImage(photo, 0, 0, canvas.width, canvas.height);
  const rows = show(threshold);
  element("classes").replaceChildren();
  for (const [colour, ...texts] of rows.length ? rows : [["transparent", "Nothing passes.", ""]]) {
    const row = element("classes").insertRow();
    for (const text of ["■", ...texts]) row.insertCell().textContent = text;
    row.cells[0].style.color = colour;
  }
}

async function predict(file) {
  if (!file || !model) return;
  request?.abort();
  const { signal } = (request = new AbortController());
  element("result").hidden = true;
  say(`Predicting ${file.name}…`);
  try {
    const answer = await ask("preview", { method: "POST", body: file, signal });
    const image = await loadImage(answer.photo);
    signal.throwIfAborted();
    photo = image;
    const scale = Math.max(1, LEAST_SIDE / Math.max(photo.width, photo.height));
    canvas.width = Math.round(photo.width * scale);
    canvas.height = Math.round(photo.height * scale);
    const drawer = await (answer.detections ? detections : answer.low ? regions : classes)(answer);
    signal.throwIfAborted();
    show = drawer;
    slider.min = answer.least_score;
    draw();
    element("result").hidden = false;
    say(`${file.name}, ${answer.width} × ${answer.height}`);
  } catch (error) {
    if (!signal.aborted) say(`${file.name}: ${error.message}`, true);
  }
}

async function start() {
  try {
    model = await ask("model");
  } catch (error) {
    element("login").hidden = error.status != 401 && !element("token").value;
    if (error.status != 401) say(error.message, true);
    else if (element("token").value) say("That is not the server's token.", true);
    return;
  }
  say("");
  element("login").hidden = true;
  element("drop").hidden = false;
  document.title = element("name").textContent = model.name;
  const count = model.classes.length;
  element("about").textContent = `A ${model.task} model with ${count} class${count == 1 ? "" : "es"}.`;
  slider.value = Math.min(1, ...(model.score_thr instanceof Object ? Object.values(model.score_thr) : [model.score_thr ?? 0]));
}

slider.addEventListener("input", () => {
  slider.step = 0.01; // The model's own threshold, which the slider starts at, has more digits.
  hasMoved = true;
  draw();
});
slider.addEventListener("keydown", () => (slider.step = 0.01));
element("login").addEventListener("submit", (event) => {
  event.preventDefault();
  start();
});
element("file").addEventListener("change", (event) => {
  predict(event.target.files[0]);
  event.target.value = ""; // so that the same file can be chosen again
});
addEventListener("paste", (event) => predict(event.clipboardData.files[0]));
for (const name of ["dragover", "dragleave", "drop"]) {
  addEventListener(name, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", name == "dragover");
    if (name == "drop") predict(event.dataTransfer.files[0]);
  });
}
start();

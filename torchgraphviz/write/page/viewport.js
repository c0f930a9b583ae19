// Which part of the level is in view: pan, zoom and fit, and their keys and buttons.

import { byId } from "./dom.js";

const MARGIN = 24;
const READABLE_ZOOM = 0.8;
const [LEAST_ZOOM, MOST_ZOOM, ZOOM_STEP] = [0.02, 4, 1.25];
const KEY_STEP = 80;
const KEPT_IN_SIGHT = 60;

export const viewport = byId("viewport");
const cameras = new Map();
let camera = { x: 0, y: 0, zoom: 1, size: [0, 0] };
let followed;

export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function moveTo(x, y, zoom = camera.zoom) {
  const [width, height] = camera.size;
  camera.x = clamp(x, KEPT_IN_SIGHT - width * zoom, viewport.clientWidth - KEPT_IN_SIGHT);
  camera.y = clamp(y, KEPT_IN_SIGHT - height * zoom, viewport.clientHeight - KEPT_IN_SIGHT);
  Object.assign(camera, { zoom, across: viewport.clientWidth });
  const shift = `translate(${Math.round(camera.x)}px, ${Math.round(camera.y)}px)`;
  byId("canvas").style.transform = `${shift} scale(${zoom})`;
}

export const pan = (right, down) => moveTo(camera.x + right, camera.y + down);

export function zoomBy(factor, x = viewport.clientWidth / 2, y = viewport.clientHeight / 2) {
  const zoom = clamp(camera.zoom * factor, Math.min(LEAST_ZOOM, camera.zoom), MOST_ZOOM);
  const change = zoom / camera.zoom;
  moveTo(x - (x - camera.x) * change, y - (y - camera.y) * change, zoom);
}

/** What does not fit at `leastZoom` is shown from its top. */
function fit(leastZoom = 0) {
  const [width, height] = camera.size;
  const [across, down] = [viewport.clientWidth, viewport.clientHeight];
  const [byWidth, byHeight] = [(across - 2 * MARGIN) / width, (down - 2 * MARGIN) / height];
  const least = Math.min(leastZoom, Math.max(byWidth, leastZoom * READABLE_ZOOM));
  const zoom = clamp(Math.min(byWidth, byHeight), Math.max(least, 1e-3), 1);
  moveTo((across - width * zoom) / 2, Math.max((down - height * zoom) / 2, MARGIN), zoom);
}

/** Returns to where the reader left this level, if they have been here in as wide a window. */
export function lookAt(level, size) {
  const known = cameras.get(level);
  camera = known ?? { size };
  cameras.set(level, camera);
  if (known?.across === viewport.clientWidth) pan(0, 0);
  else fit(READABLE_ZOOM);
}

/** Brings an element to the middle, unless it is in full view. One too wide for that shrinks. */
export function reveal(element) {
  const room = (viewport.clientWidth - MARGIN) / element.getBoundingClientRect().width;
  if (room < 1) zoomBy(room);
  const [box, view] = [element.getBoundingClientRect(), viewport.getBoundingClientRect()];
  const shift = (start, end) =>
    box[start] >= view[start] && box[end] <= view[end]
      ? 0
      : (view[start] + view[end] - box[start] - box[end]) / 2;
  pan(shift("left", "right"), shift("top", "bottom"));
}

/** The element stays in view when the window changes its size. */
export function keepInSight(element, shouldReveal, mustBeReadable) {
  followed = element;
  if (!element || !shouldReveal) return;
  const least = mustBeReadable ? READABLE_ZOOM : READABLE_ZOOM / 2;
  if (camera.zoom < least) zoomBy(READABLE_ZOOM / camera.zoom);
  reveal(element);
}

export const VIEW_KEYS = {
  ArrowLeft: () => pan(KEY_STEP, 0),
  ArrowRight: () => pan(-KEY_STEP, 0),
  ArrowUp: () => pan(0, KEY_STEP),
  ArrowDown: () => pan(0, -KEY_STEP),
  PageUp: () => pan(0, viewport.clientHeight - KEY_STEP),
  PageDown: () => pan(0, KEY_STEP - viewport.clientHeight),
  "+": () => zoomBy(ZOOM_STEP),
  "=": () => zoomBy(ZOOM_STEP),
  "-": () => zoomBy(1 / ZOOM_STEP),
  0: () => fit(),
};
byId("zoom-in").onclick = VIEW_KEYS["+"];
byId("zoom-out").onclick = VIEW_KEYS["-"];
byId("fit").onclick = VIEW_KEYS[0];

// A narrower window keeps its middle, and then the selection. A hidden one has no size.
new ResizeObserver(() => {
  if (!viewport.clientWidth || !camera.across) return;
  pan((viewport.clientWidth - camera.across) / 2, 0);
  if (followed?.isConnected) reveal(followed);
}).observe(viewport);

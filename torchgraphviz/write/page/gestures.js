// Pan and zoom by wheel, drag and pinch.

import { clamp, pan, reveal, viewport, zoomBy } from "./viewport.js";

const DRAG_SLACK = 4;
const PIXELS_PER_LINE = 16;

function zoomAround(factor, x, y) {
  const { left, top } = viewport.getBoundingClientRect();
  zoomBy(factor, x - left, y - top);
}

viewport.onwheel = (event) => {
  event.preventDefault();
  const unit = event.deltaMode ? PIXELS_PER_LINE : 1;
  const [right, down] = [event.deltaX * unit, event.deltaY * unit];
  // A pinch on a trackpad arrives as small steps with Ctrl held.
  if (event.ctrlKey || event.metaKey) {
    zoomAround(Math.exp(-clamp(down, -25, 25) / 100), event.x, event.y);
  } else if (event.shiftKey) pan(-(right || down), 0);
  else pan(-right, -down);
};

/** The last event of the mouse or of each finger that is down. */
const grips = new Map();
const distance = (a, b) => Math.hypot(a.x - b.x, a.y - b.y);

viewport.onpointerdown = (event) => {
  if (event.isPrimary) grips.clear();
  if (!event.button) grips.set(event.pointerId, event);
};
viewport.onpointerup = viewport.onpointercancel = (event) => grips.delete(event.pointerId);
viewport.onpointermove = (event) => {
  if (!event.buttons) grips.delete(event.pointerId);
  const before = grips.get(event.pointerId);
  if (!before) return;
  const other = [...grips.values()].find((grip) => grip !== before);
  const isDragging = viewport.hasPointerCapture(event.pointerId);
  if (!other && !isDragging && distance(before, event) <= DRAG_SLACK) return;
  // Capturing also keeps the end of a drag from clicking the card under it.
  viewport.setPointerCapture(event.pointerId);
  pan((event.x - before.x) / grips.size, (event.y - before.y) / grips.size);
  if (other && distance(before, other)) {
    const factor = distance(event, other) / distance(before, other);
    zoomAround(factor, (event.x + other.x) / 2, (event.y + other.y) / 2);
  }
  grips.set(event.pointerId, event);
};
// The second click of a double click would land on a card of the level that the first one opened.
viewport.addEventListener(
  "click",
  (event) => {
    if (event.detail < 2) return;
    event.preventDefault();
    event.stopPropagation();
  },
  { capture: true },
);
viewport.ondragstart = () => false;
viewport.addEventListener("focusin", ({ target }) => {
  if (target !== viewport && target.matches(":focus-visible")) reveal(target);
});

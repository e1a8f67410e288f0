// A picture that is dragged or scrolled to move, and zoomed with Ctrl and the wheel, or a pinch.

const ZOOM = { most: 3, step: 1.3, leastAtFirst: 0.9 };

class Zoom {
  #scale = null;
  #size;
  picture = svg("svg", { onpointerdown: (x) => this.#pan(x) });
  element = html("div", { class: "scroll canvas", onwheel: (x) => this.#wheel(x) }, this.picture);
  buttons = [
    button("−", () => this.#zoomBy(1 / ZOOM.step), { class: "tool", "aria-label": "Zoom out" }),
    button("+", () => this.#zoomBy(ZOOM.step), { class: "tool", "aria-label": "Zoom in" }),
    button("Fit", () => this.#setScale(this.#fitting()), { class: "tool" }),
    button("100%", () => this.#zoomBy(1 / this.#scale), { class: "tool" }),
  ];

  constructor(id) {
    this.picture.id = id;
  }

  // The picture's origin is the middle of its top edge.
  show({ width, height }, ...children) {
    const isFirst = this.#scale === null;
    this.#size = { width, height };
    this.picture.setAttribute("viewBox", `${-width / 2} 0 ${width} ${height}`);
    refill(this.picture, children);
    this.#setScale(this.#scale ?? clamp(this.element.clientWidth / width, ZOOM.leastAtFirst, 1));
    if (isFirst)
      this.element.scrollLeft = (this.element.scrollWidth - this.element.clientWidth) / 2;
  }

  // Scrolls so that an element is where another was, which `getBoundingClientRect` gave as `was`.
  keepAt(element, was) {
    const now = element.getBoundingClientRect();
    this.element.scrollBy((now.left + now.right - was.left - was.right) / 2, now.top - was.top);
  }

  #fitting() {
    const { offsetWidth, offsetHeight } = this.element;
    return Math.min(
      (offsetWidth - 2) / this.#size.width,
      (offsetHeight - 2) / this.#size.height,
      1,
    );
  }

  #setScale(scale) {
    this.#scale = clamp(scale, this.#fitting(), ZOOM.most);
    for (const side of ["width", "height"])
      this.picture.setAttribute(side, this.#size[side] * this.#scale);
  }

  // Zooms so that a point of the window stays in place, by default the middle of the view.
  #zoomBy(factor, point) {
    const frame = this.element.getBoundingClientRect();
    const { x, y } = point ?? { x: frame.x + frame.width / 2, y: frame.y + frame.height / 2 };
    const before = this.picture.getBoundingClientRect();
    this.#setScale(this.#scale * factor);
    const after = this.picture.getBoundingClientRect();
    const growth = after.width / before.width;
    this.element.scrollBy(
      after.x + (x - before.x) * growth - x,
      after.y + (y - before.y) * growth - y,
    );
  }

  #wheel(event) {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    this.#zoomBy(ZOOM.step ** (-clamp(event.deltaY, -50, 50) / 50), event);
  }

  #pan(start) {
    if (start.pointerType !== "mouse" || start.target.closest("[tabindex], .wire")) return;
    const { scrollLeft, scrollTop } = this.element;
    drag(start, ({ x, y }) =>
      this.element.scrollTo(scrollLeft + start.x - x, scrollTop + start.y - y),
    );
  }
}

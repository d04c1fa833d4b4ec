// Building and updating elements. Strings only ever become text nodes and attribute values.

/** Make an element from "tag.class.class", its attributes and its children. */
export function h(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag || "div");
  if (classes.length) element.className = classes.join(" ");
  for (const [key, value] of Object.entries(attributes ?? {})) {
    if (value != null && value !== false) set(element, key, value === true ? "" : value);
  }
  element.append(...present(children));
  return element;
}

function present(children) {
  return children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
}

function set(element, key, value) {
  // The content security policy allows styles only through this property.
  if (key === "style") element.style.cssText = value;
  else element.setAttribute(key, value);
}

/** Give an element these children. What is unchanged stays, with its focus and selection. */
export function update(element, ...children) {
  const key = document.activeElement?.dataset.key;
  patchChildren(element, h("div", null, children));
  if (key && document.activeElement?.dataset.key !== key) {
    element.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
  }
}

function patchChildren(old, wanted) {
  const children = [...wanted.childNodes];
  while (old.childNodes.length > children.length) old.lastChild.remove();
  children.forEach((child, at) => {
    const current = old.childNodes[at];
    if (!current) old.append(child);
    else if (current.nodeName !== child.nodeName) current.replaceWith(child);
    else if (current.nodeType === Node.TEXT_NODE) {
      if (current.data !== child.data) current.data = child.data;
    } else {
      for (const key of current.getAttributeNames()) {
        // What the viewer has unfolded stays so.
        if (!child.hasAttribute(key) && key !== "open") current.removeAttribute(key);
      }
      for (const { name, value } of child.attributes) {
        if (current.getAttribute(name) !== value) set(current, name, value);
      }
      patchChildren(current, child);
    }
  });
}

export function section(id, title, aside, ...body) {
  const head = h(".section-head", null, h("h2", { id: `${id}-title` }, title), aside);
  return h("section", { id, "aria-labelledby": `${id}-title` }, head, body);
}

export function empty(text) {
  return h("p.empty", null, withCode(text));
}

/** Set what a message has between backticks as code. */
export function withCode(text) {
  return text.split(/`([^`]+)`/).map((part, at) => (at % 2 ? h("code", null, part) : part));
}

/** A button that sets one field of the view. */
export function choice(field, value, isPressed, ...label) {
  const attributes = { "data-field": field, "data-value": value, "data-key": `${field} ${value}` };
  return h("button.choice", { type: "button", "aria-pressed": `${isPressed}`, ...attributes }, label);
}

/** A key to patterns, from pairs of a swatch's classes and its meaning. */
export function legend(items) {
  const entry = ([classes, text]) => h("li", null, h(`i.swatch.${classes}`), text);
  return h("ul.legend", null, items.map(entry));
}

/** A table whose cells carry their headers, by which a phone shows each row as a block. */
export function table(name, columns, rows) {
  const cell = (content, at) => {
    const [title, kind] = columns[at];
    return h(`td.${kind}`, { "data-title": title }, content);
  };
  const header = ([title, kind]) => h(`th.${kind}`, { scope: "col" }, title);
  return h(
    `table.${name}`,
    null,
    h("thead", null, h("tr", null, columns.map(header))),
    h("tbody", null, rows.map((cells) => h("tr", null, cells.map(cell)))),
  );
}

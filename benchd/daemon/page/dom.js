// Describes elements as plain objects, and brings the document in line with such a description.
//
// Nodes are changed in place and not replaced, so that a refresh keeps the selection, the focus and
// the scroll position. Every string becomes a text node, so a server's words cannot become markup.

const HTML = "http://www.w3.org/1999/xhtml";
const SVG = "http://www.w3.org/2000/svg";
const descriptions = new WeakMap(); // what each element was last made to match

const isShown = (child) => child || child === 0;
const describer = (namespace) => (tag, attributes, ...children) => ({
  namespace,
  tag,
  attributes,
  children: children.flat(Infinity).filter(isShown),
});

// Besides attributes, these take `key`, which identifies an element among its siblings, event
// handlers such as `onclick`, the property `value`, and `style` as an object.
export const html = describer(HTML);
export const svg = describer(SVG);

export function render(root, children) {
  const selection = getSelection();
  const ends = selection.isCollapsed
    ? []
    : [
        { node: selection.anchorNode, offset: selection.anchorOffset },
        { node: selection.focusNode, offset: selection.focusOffset },
      ];
  const focused = document.activeElement;
  updateChildren(root, children.flat(Infinity).filter(isShown), ends);
  // A node that moves among its siblings loses both of these.
  if (focused !== document.activeElement && focused?.isConnected) focused.focus({ preventScroll: true });
  if (ends.length) restoreSelection(selection, ...ends);
}

function restoreSelection(selection, anchor, focus) {
  const isValid = ({ node, offset }) => node.isConnected && offset <= (node.length ?? node.childNodes.length);
  const isIntact =
    selection.anchorNode === anchor.node &&
    selection.anchorOffset === anchor.offset &&
    selection.focusNode === focus.node &&
    selection.focusOffset === focus.offset;
  if (!isIntact && isValid(anchor) && isValid(focus)) {
    selection.setBaseAndExtent(anchor.node, anchor.offset, focus.node, focus.offset);
  }
}

// Siblings without a key are told apart by their tag, their first class and their order.
function identify(siblings) {
  const seen = new Map();
  return siblings.map((child) => {
    const key = child?.attributes?.key ?? child?.attributes?.class?.split(" ")[0];
    const kind = child?.tag ? `${child.tag} ${key}` : "text";
    seen.set(kind, (seen.get(kind) ?? 0) + 1);
    return `${kind} ${seen.get(kind)}`;
  });
}

function updateChildren(parent, children, selectionEnds) {
  const nodes = [...parent.childNodes];
  const identities = identify(children);
  const existing = new Map(identify(nodes.map((node) => descriptions.get(node))).map((id, n) => [id, nodes[n]]));
  const wanted = new Set(identities);
  for (const [identity, node] of existing) if (!wanted.has(identity)) node.remove();
  let next = parent.firstChild;
  children.forEach((child, index) => {
    const node =
      existing.get(identities[index]) ??
      (child.tag ? document.createElementNS(child.namespace, child.tag) : document.createTextNode(""));
    if (child.tag) updateElement(node, child, selectionEnds);
    else updateText(node, String(child), selectionEnds);
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  });
}

function updateElement(element, description, selectionEnds) {
  const before = descriptions.get(element)?.attributes ?? {};
  descriptions.set(element, description);
  updateChildren(element, description.children, selectionEnds);
  for (const name of Object.keys({ ...before, ...description.attributes })) {
    const value = description.attributes[name];
    if (name === "key") continue;
    if (name.startsWith("on") || name === "value") {
      if (element[name] !== value) element[name] = value ?? null;
    } else if (name === "style") {
      // The content security policy forbids the attribute, but not the object model.
      element.removeAttribute("style");
      Object.assign(element.style, value);
    } else if (value !== before[name]) {
      if (isShown(value)) element.setAttribute(name, value);
      else element.removeAttribute(name);
    }
  }
}

// Replaces only the part that differs, so that a counter can tick beside or inside a selection.
function updateText(node, text, selectionEnds) {
  const old = node.data;
  if (old === text) return;
  const shorter = Math.min(old.length, text.length);
  let [head, tail] = [0, 0];
  while (head < shorter && old[head] === text[head]) head++;
  while (head + tail < shorter && old.at(-1 - tail) === text.at(-1 - tail)) tail++;
  node.replaceData(head, old.length - head - tail, text.slice(head, text.length - tail));
  for (const end of selectionEnds) {
    if (end.node === node && end.offset > head) end.offset = Math.max(head, end.offset + text.length - old.length);
  }
}

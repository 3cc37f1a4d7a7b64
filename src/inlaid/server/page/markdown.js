// Draws the tree that the server parses Markdown into. Only these tags are made, and none loads anything.

const TAGS = new Set(
  "p br hr h1 h2 h3 h4 h5 h6 blockquote ul ol li pre code em strong s table thead tbody tr th td".split(" "),
);
const PARSE_MILLISECONDS = 500; // Each parse takes a core from the model for a moment.

function drawn(node) {
  if (typeof node === "string") return node;
  const [tag, { href = "", start, style = "" }, children] = node;
  const inner = children.map(drawn);
  if (tag === "a" && /^(https?|mailto):/i.test(href)) {
    return make("a", { href, title: href, target: "_blank", rel: "noreferrer" }, ...inner);
  }
  const element = make(TAGS.has(tag) ? tag : "span", start === undefined ? {} : { start }, ...inner);
  if (style) element.className = style.replace("text-align:", "");
  return element;
}

/** The part of `text` that `parsed` covers is drawn from its tree, and the rest as it is. */
function showMarkdown(element, text, parsed) {
  const rest = text.slice(parsed?.length ?? 0).trimStart();
  element.replaceChildren(...(parsed?.tree ?? []).map(drawn), make("p", { className: "plain" }, rest));
}

async function parse(text) {
  const tree = await api.tree(text);
  return tree && { tree, length: text.length };
}

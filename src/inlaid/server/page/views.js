// The page's small parts. Whatever a user or a model wrote is set as text.

const byId = (id) => document.getElementById(id);
const fromTemplate = (id) => document.importNode(byId(id).content.firstElementChild, true);

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** An attachment has a `name` and a `kind`, and its `file` unless that was too large to keep. */
function previewOf({ name, kind, file }, onRemove) {
  const figure = fromTemplate("preview");
  if (file && kind !== "file") {
    const src = URL.createObjectURL(file);
    const shown = kind === "image" ? pictureOf(src, name) : make(kind, { src, controls: true });
    // The server reads more formats than a browser shows.
    shown.addEventListener("error", () => shown.remove(), { capture: true });
    figure.prepend(shown);
  }
  figure.title = figure.querySelector("figcaption").textContent = name;
  const button = figure.querySelector(".remove");
  if (onRemove) Object.assign(button, { ariaLabel: `Remove ${name}`, onclick: onRemove });
  else button.remove();
  return figure;
}

/** Removes an element, and frees the files that it shows. */
function discard(element) {
  for (const media of element.querySelectorAll("[src]")) URL.revokeObjectURL(media.src);
  element.remove();
}

function pictureOf(src, alt) {
  const onclick = () => {
    Object.assign(byId("viewer").querySelector("img"), { src, alt });
    byId("viewer").showModal();
  };
  const properties = { type: "button", className: "enlarge", ariaLabel: `Enlarge ${alt}`, onclick };
  return make("button", properties, make("img", { src, alt }));
}

function copyButton(text) {
  const button = make("button", { type: "button" }, "Copy");
  button.onclick = async () => {
    await (navigator.clipboard?.writeText(text) ?? copyBySelecting(text));
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return button;
}

/** A page has no `clipboard` if it came over plain HTTP from another machine, as on a phone. */
function copyBySelecting(value) {
  const [field, focused] = [make("textarea", { value, readOnly: true }), document.activeElement];
  document.body.append(field);
  field.select();
  document.execCommand("copy");
  field.remove();
  focused.focus();
}

function downloadButton(label, name, text) {
  const onclick = () => {
    const href = URL.createObjectURL(new Blob([text]));
    make("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  };
  return make("button", { type: "button", ariaLabel: `Download ${name}`, onclick }, label);
}

/** Follows growing content, except while the reader has scrolled back. */
function followEnd(scroller, content) {
  let following = true;
  let lastTop = 0;
  scroller.onscroll = () => {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    if (scrollHeight - scrollTop - clientHeight < 8) following = true;
    else if (scrollTop < lastTop) following = false;
    lastTop = scrollTop;
  };
  const observer = new ResizeObserver(() => {
    if (following) scroller.scrollTop = scroller.scrollHeight;
  });
  observer.observe(content);
  observer.observe(scroller);
}

async function askForKey(wasWrong) {
  const dialog = byId("key-dialog");
  byId("key-reason").textContent = wasWrong ? "That key was refused." : "This server needs an API key.";
  byId("key").value = dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  byId("unlock").hidden = Boolean(dialog.returnValue);
  return dialog.returnValue ? byId("key").value : "";
}

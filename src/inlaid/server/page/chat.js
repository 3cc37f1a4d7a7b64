// The conversation, and what each control does to it.

const api = new Api(askForKey);
const draft = new Draft();
let messages = []; // Only turns that were answered, so a failed one cannot spoil the next.
let uses = new Map(); // By model.
let answering = null; // The AbortController of the turn under way.

async function ask() {
  const question = !answering && draft.take();
  if (!question) return;
  const history = messages; // A new chat may replace it meanwhile.
  const turn = new Turn(question.text, question.attachments);
  const { signal } = setAnswering(new AbortController());
  showError(null);
  byId("turns").append(turn.element);
  turn.element.scrollIntoView(false);

  let failure;
  try {
    if (!byId("model").value) await listModels();
    await currentUse().run({ model: byId("model").value, question, history, turn, signal });
  } catch (error) {
    if (!signal.aborted) failure = error;
  }

  setAnswering(null);
  if (history !== messages) return;
  if (failure || !turn.hasBegun) {
    turn.element.remove();
    draft.putBack(question);
    showError(failure);
  } else {
    turn.finish(signal.aborted);
    if (turn.message) history.push(turn.message, { role: "assistant", content: turn.answer });
  }
}

function startNewChat() {
  answering?.abort();
  messages = [];
  for (const media of byId("turns").querySelectorAll("[src]")) URL.revokeObjectURL(media.src);
  byId("turns").replaceChildren();
  showError(null);
  byId("question").focus();
}

async function listModels() {
  const entries = (await api.models()).map(({ id, abilities }) => [id, useOf(abilities)]);
  uses = new Map(entries.filter(([, use]) => use));
  const names = [...uses.keys()];
  const short = names.map((name) => name.split("/").findLast(Boolean));
  const labels = new Set(short).size === names.length ? short : names;
  byId("model").replaceChildren(...names.map((name, i) => new Option(labels[i], name)));
  showUse(currentUse());
}

const currentUse = () => uses.get(byId("model").value) ?? USES.chat;

function setAnswering(controller) {
  // A button that is hidden would take the focus with it.
  if (document.activeElement.matches("#send, #stop") && !isTouch()) byId("question").focus();
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
  return (answering = controller);
}

function showError(error) {
  byId("error").textContent = error?.message ?? "";
}

const isTouch = () => matchMedia("(pointer: coarse)").matches;

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  ask();
};
byId("question").onkeydown = (event) => {
  // A touch keyboard has no Shift+Enter, so there Enter adds a line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || isTouch()) return;
  event.preventDefault();
  ask();
};
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) answering?.abort();
};
byId("stop").onclick = () => answering?.abort();
byId("new-chat").onclick = startNewChat;
byId("model").onchange = () => showUse(currentUse());

byId("attach").onclick = () => byId("picker").click();
byId("picker").onchange = ({ target }) => {
  draft.attach(target.files);
  target.value = ""; // Or the same file could not be picked twice.
};
document.addEventListener("paste", ({ clipboardData: { files } }) => {
  if (files.length) draft.attach(files);
});
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") draft.attach(event.dataTransfer.files);
  });
}

followEnd(byId("scroller"), byId("turns"));
showUse(currentUse());
listModels().catch(showError);

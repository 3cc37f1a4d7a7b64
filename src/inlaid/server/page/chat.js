// The conversation, and what each control does to it.

const api = new Api(askForKey);
const storage = new Storage();
const draft = new Draft(showControls);
let turns = [];
let models = []; // Those that the page has a use for.
let answering = null; // The turn under way.

async function ask(readsPages = false) {
  const question = !answering && draft.take();
  if (!question) return;
  const turn = setAnswering(Turn.begin(question, settings().detail));
  showError(null);
  await restoring;
  const earlier = turns.map(({ record }) => record);
  turns.push(turn);
  byId("turns").append(turn.element);
  turn.element.scrollIntoView(false);
  keep(turn);

  let failure;
  try {
    if (!models.length) await listModels();
    if (!models.length) throw new Error("no model that is served here can chat, transcribe or speak");
    await currentUse().run({ model: currentModel(), models, turn, earlier, settings: settings(), readsPages });
  } catch (error) {
    failure = error;
    turn.ending = turn.signal.aborted ? "stopped" : "failed";
  }
  await turn.finish();
  if (turns.includes(turn)) settle(turn, failure); // Unless a new chat has begun meanwhile.
  setAnswering(null);
}

/** Whatever came of a turn stays. What it has left undone goes back to the draft. */
function settle(turn, failure) {
  const { text, attachments, isAnswered, id } = turn.record;
  if (failure && !isAnswered) draft.putBack(text, attachments.filter(({ note }) => !note?.isWhole));
  if (failure && !turn.signal.aborted) showError(failure);
  if (turn.hasResults) return keep(turn);
  turns.pop();
  discard(turn.element);
  storage.delete("turns", id).catch(warnOfStorage);
}

function keep(turn) {
  if (turns.includes(turn)) storage.put("turns", turn.stored).catch(warnOfStorage);
}

function warnOfStorage(error) {
  if (!byId("error").textContent) showError(error);
}

async function restore() {
  const [[saved = {}], records] = await Promise.all([storage.all("settings"), storage.all("turns")]);
  for (const field of byId("settings").elements) if (field.name) field.value = saved[field.name] ?? "";
  turns = records.map((record) => new Turn(record));
  byId("turns").append(...turns.map(({ element }) => element));
  return saved;
}

function startNewChat() {
  answering?.stop();
  for (const { element } of turns.splice(0)) discard(element);
  showError(null);
  storage.clear("turns").catch(warnOfStorage);
  byId("question").focus();
}

async function listModels() {
  models = (await api.models()).filter(useOf);
  const names = models.map(({ id }) => id);
  const short = names.map((name) => name.split("/").findLast(Boolean));
  const labels = new Set(short).size === names.length ? short : names;
  const chosen = byId("model").value || (await restoring)?.model;
  byId("model").replaceChildren(...names.map((name, i) => new Option(labels[i], name, false, name === chosen)));
  showControls();
}

const currentModel = () => models.find(({ id }) => id === byId("model").value);
const currentUse = () => (currentModel() ? useOf(currentModel()) : USES.chat);
const settings = () => Object.fromEntries(new FormData(byId("settings")));

function keepSettings() {
  storage.put("settings", { id: 0, model: byId("model").value, ...settings() }).catch(warnOfStorage);
}

function showControls() {
  const use = currentUse();
  byId("welcome").querySelector("h2").textContent = use.title;
  byId("welcome").querySelector("p").textContent = use.help;
  byId("question").placeholder = use.placeholder;
  byId("attach").hidden = use === USES.speak;
  byId("open-settings").hidden = use !== USES.chat;
  byId("read").hidden = use !== USES.chat || !draft.attachments.some(hasPages);
}

function setAnswering(turn) {
  // A button that is hidden would take the focus with it.
  if (document.activeElement.matches("#send, #stop, #read") && !isTouch()) byId("question").focus();
  byId("send").hidden = byId("read").disabled = Boolean(turn);
  byId("stop").hidden = !turn;
  return (answering = turn);
}

function showError(error) {
  byId("error").textContent = error?.message ?? "";
}

const isTouch = () => matchMedia("(pointer: coarse)").matches;

// Send and Stop take each other's place, so the second click of a pair would undo the first.
const once = (action) => (event) => {
  event.preventDefault();
  if (event.detail <= 1) action();
};
byId("send").onclick = once(ask);
byId("stop").onclick = once(() => answering?.stop());
byId("read").onclick = () => ask(true);
byId("question").onkeydown = (event) => {
  // A touch keyboard has no Shift+Enter, so there Enter adds a line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || isTouch()) return;
  event.preventDefault();
  ask();
};
document.onkeydown = (event) => {
  const closesDialog = document.querySelector("dialog[open]");
  if (event.key === "Escape" && !event.isComposing && !closesDialog) answering?.stop();
};
byId("new-chat").onclick = startNewChat;
byId("unlock").onclick = () => listModels().then(() => showError(null), showError);
byId("model").onchange = () => {
  showControls();
  keepSettings();
};
byId("open-settings").onclick = () => byId("settings-dialog").showModal();
byId("settings-dialog").onclose = keepSettings;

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
showControls();
const restoring = restore().catch(warnOfStorage);
listModels().catch(showError);

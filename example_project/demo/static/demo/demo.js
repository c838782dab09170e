// Submits forms with fetch(), and renders each response with its rate limit headers.
async function submitForm(form) {
  const body = form.method === "post" ? new URLSearchParams(new FormData(form)) : undefined;
  let response;
  try {
    response = await fetch(form.action, { method: form.method, body });
  } catch {
    return { title: "No answer", text: "The server did not answer. Is it still running?" };
  }
  const data = await response.json().catch(() => ({ detail: "The request failed." }));
  const remainingText = data.remaining === null ? "You are exempt." : `${data.remaining} left.`;
  return {
    ok: response.ok,
    title: `${response.status} ${response.statusText}`,
    text: `${data.detail ?? `${data.quote} ${remainingText}`} ${data.retry_after_text ?? ""}`,
    headers: ["RateLimit", "Retry-After"]
      .filter((name) => response.headers.has(name))
      .map((name) => `${name}: ${response.headers.get(name)}`),
  };
}

function createTextElement(name, text) {
  return Object.assign(document.createElement(name), { textContent: text });
}

for (const form of document.querySelectorAll("form[data-fetch]")) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const { ok, title, text, headers = [] } = await submitForm(form);
    const output = form.nextElementSibling;
    output.replaceChildren(
      createTextElement("b", title),
      text,
      createTextElement("code", headers.join("\n")),
    );
    output.className = ok ? "ok" : "rejected";
    output.hidden = false;
  });
}

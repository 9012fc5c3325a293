for (const button of document.querySelectorAll("button.copy")) {
  button.addEventListener("click", async () => {
    const fix = button.previousElementSibling;
    getSelection().selectAllChildren(fix);
    try {
      await navigator.clipboard.writeText(fix.textContent);
    } catch {
      document.execCommand("copy"); // notebooks and plain HTTP may withhold the clipboard
    }
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
}

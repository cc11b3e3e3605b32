from . import DOCS, generated

for name, text in generated().items():
    (DOCS / name).write_text(text, encoding="utf-8")

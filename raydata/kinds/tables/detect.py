"""How `raydata init` makes a table of whatever no other kind claims."""

from raydata.kinds.detection import Evidence, Line, Preview, Proposal, Starter


class TableStarter(Starter):
    def from_rows(self, preview: Preview) -> Proposal:
        if preview.target:
            target = Line("target", preview.target, "guessed from its name")
        else:
            last = (preview.single_valued or list(preview.columns))[-1]
            target = Line("target", last, "the last column; is that right?")
        lines = [Line("path", preview.path), target]
        features = [name for name in preview.columns if name != target.value]
        if ids := list(filter(preview.hardly_repeats, features)):
            lines.append(Line("drop_columns", ids, "these hardly repeat, like ids"))
        lines.append(Line("normalize", "standard", "or minmax, or false"))
        if not preview.has_splits:
            lines.append(Line("test_size", 0.2, optional=True))
        return Proposal(Evidence.NONE, lines + preview.text_lines)

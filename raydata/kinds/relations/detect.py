"""How `raydata init` recognises triples."""

from raydata.formats.columns import TEXT, is_list
from raydata.kinds.detection import Evidence, Line, Preview, Proposal, Starter
from raydata.records.edge_checks import may_end_in_relation
from raydata.records.roles import USUAL_NAMES
from raydata.records.vocabulary import as_ids, distinct_ids


class RelationStarter(Starter):
    def from_rows(self, preview: Preview) -> Proposal | None:
        columns = [
            column for name, column in preview.columns.items() if name != preview.split_column
        ]
        if len(columns) != 3 or any(is_list(column.type) for column in columns):
            return None
        named = preview.named(USUAL_NAMES["relation"])
        if not named and (preview.has_header or columns[1].type != TEXT):
            return None
        lines = [Line("triples", preview.path, "head, relation, tail")]
        ids = (distinct_ids([as_ids(column.drop_null())]) for column in columns)
        if not named and may_end_in_relation(*ids):
            lines = [Line("triples", preview.path, "head, tail, relation")]
            lines.append(Line("relation_column", 2, "it has the fewest values; if not, set 1"))
        if preview.split_column and not preview.has_splits:
            lines.append(Line("split_column", preview.split_column))
        elif not preview.has_splits:
            lines.append(Line("ratios", [0.8, 0.1, 0.1], "train, val and test"))
        lines.append(Line("num_negatives", 1, "for each positive"))
        return Proposal(Evidence.LAYOUT, lines + preview.text_lines)

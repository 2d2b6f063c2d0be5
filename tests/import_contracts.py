"""A contract for import-linter. Its own `acyclic_siblings` judges packages, and not files."""

import graphlib

import grimp
from importlinter import Contract, ContractCheck, fields, output


class NoCircles(Contract):
    """Imports that only annotations need count too, unless they are in `ignore_annotations`."""

    ignore_annotations = fields.ListField(subfield=fields.StringField())

    def check(self, graph, verbose):
        annotated = grimp.build_graph(*self.session_options["root_packages"], cache_dir=None)
        for expression in self.ignore_annotations:
            for pair in annotated.find_matching_direct_imports(expression):
                if not graph.direct_import_exists(**pair):
                    annotated.remove_import(**pair)
        imports = {
            name: annotated.find_modules_directly_imported_by(name) - {name}
            for name in annotated.modules
        }
        circles = []
        while True:
            try:
                graphlib.TopologicalSorter(imports).prepare()
                return ContractCheck(kept=not circles, metadata={"circles": circles})
            except graphlib.CycleError as error:
                circles.append(circle := error.args[1][::-1])
                imports[circle[0]].remove(circle[1])

    def render_broken_contract(self, check):
        for circle in check.metadata["circles"]:
            output.print_error(" -> ".join(circle))

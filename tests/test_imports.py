"""import-linter holds the rows of folders apart. This holds every file."""

from graphlib import TopologicalSorter

import grimp


def test_no_files_import_each_other_in_a_circle_not_even_for_types_or_inside_a_function():
    graph = grimp.build_graph("trainer", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}

    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 100  # a CycleError names the files

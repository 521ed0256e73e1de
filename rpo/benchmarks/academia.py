"""AgentBoard's Academia: questions about a graph of papers, from a file or generated."""

import functools
import itertools
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pydantic

from rpo.benchmark import Benchmark
from rpo.benchmarks.agentboard import Backend, Domain, Solver, TaskCandidate, ToolCaller
from rpo.benchmarks.names import generate_names
from rpo.benchmarks.records import read_json_lines
from rpo.tools import Tool

PAPER_GRAPH, AUTHOR_GRAPH = "PaperNet", "AuthorNet"
HIDDEN_FIELDS = {"title", "doi", "references", "orgs"}
PRINCIPLES = {
    "loadPaperNet": "Call it once, first, if the task is about a paper.",
    "loadAuthorNet": "Call it once, before any question about an author's colleagues.",
    "neighbourCheck": "It lists what a paper cites, or in AuthorNet an author's co-authors.",
    "paperNodeCheck": "Use it for a paper's authors, year, venue or citations. Copy the title.",
    "authorEdgeCheck": "Use it for the papers that two authors wrote together.",
    "finish": "Finish only when an observation holds the answer. Give just that value.",
}


class Paper(pydantic.BaseModel):
    """`references` are other papers' `doi`, and `orgs` maps an author to an organisation."""

    title: str
    authors: list[str]
    doi: str | None = None
    year: int | None = None
    venue: str | None = None
    n_citation: int | None = None
    keywords: list[str] | None = None
    doc_type: str | None = None
    references: list[str] = []
    orgs: dict[str, str] = {}


class CitationGraphs:
    """Papers by title and authors by name. Of papers with one title, the first is the node."""

    def __init__(self, records: Sequence[Paper]) -> None:
        papers = {paper.title: paper for paper in reversed(records)}
        titles = {paper.doi: paper.title for paper in records}
        self.papers = [paper for paper in records if papers[paper.title] is paper]
        self.nodes: dict[str, dict[str, dict]] = {PAPER_GRAPH: {}, AUTHOR_GRAPH: {}}
        self.edges: dict[str, dict[str, dict[str, list[str]]]] = {PAPER_GRAPH: {}, AUTHOR_GRAPH: {}}
        for paper in self.papers:
            node = paper.model_dump(exclude=HIDDEN_FIELDS, exclude_none=True)
            self.nodes[PAPER_GRAPH][paper.title] = node
            cited_titles = (titles[doi] for doi in paper.references if doi in titles)
            self.edges[PAPER_GRAPH][paper.title] = {title: [] for title in cited_titles}
            for name in paper.authors:
                author = self.nodes[AUTHOR_GRAPH].setdefault(name, {"name": name})
                author |= {"org": paper.orgs[name]} if name in paper.orgs else {}
                self.edges[AUTHOR_GRAPH].setdefault(name, {})
            for author_name, coauthor in itertools.permutations(dict.fromkeys(paper.authors), 2):
                self.edges[AUTHOR_GRAPH][author_name].setdefault(coauthor, []).append(paper.title)
        self.has_orgs = any(paper.orgs for paper in self.papers)

    def build_tools(self, setup: Any) -> list[Tool]:
        loaded_graphs = set()

        def load_graph(graph: str) -> str:
            loaded_graphs.add(graph)
            return f"{graph} is loaded."

        def check_exists(graph: str, *nodes: str) -> None:
            if graph not in loaded_graphs:
                choices = f"The graphs are {PAPER_GRAPH} and {AUTHOR_GRAPH}."
                raise ValueError(f"Load {graph} first." if graph in self.nodes else choices)
            if missing := [node for node in nodes if node not in self.nodes[graph]]:
                raise ValueError(f"{graph} has no node {missing[0]!r}.")
            if len(nodes) == 2 and nodes[1] not in self.edges[graph][nodes[0]]:
                raise ValueError(f"{graph} has no edge from {nodes[0]!r} to {nodes[1]!r}.")

        def loadPaperNet() -> str:
            """Load PaperNet, whose nodes are papers and whose edges are citations."""
            return load_graph(PAPER_GRAPH)

        def loadAuthorNet() -> str:
            """Load AuthorNet, whose nodes are authors and whose edges are collaborations."""
            return load_graph(AUTHOR_GRAPH)

        def neighbourCheck(graph: str, node: str) -> list[str]:
            """A node's neighbours in PaperNet or AuthorNet."""
            check_exists(graph, node)
            return list(self.edges[graph][node])

        def paperNodeCheck(node: str) -> dict:
            """The facts of the paper with that title."""
            check_exists(PAPER_GRAPH, node)
            return self.nodes[PAPER_GRAPH][node]

        def authorNodeCheck(node: str) -> dict:
            """The organisation of the author with that name."""
            check_exists(AUTHOR_GRAPH, node)
            return self.nodes[AUTHOR_GRAPH][node]

        def authorEdgeCheck(node1: str, node2: str) -> dict:
            """The facts of the edge between two authors."""
            check_exists(AUTHOR_GRAPH, node1, node2)
            return {"collaborative_papers": self.edges[AUTHOR_GRAPH][node1][node2]}

        def paperEdgeCheck(node1: str, node2: str) -> dict:
            """Empty if the first paper cites the second, and otherwise an error."""
            check_exists(PAPER_GRAPH, node1, node2)
            return {}

        tools: list[Tool] = [loadPaperNet, loadAuthorNet, neighbourCheck, paperNodeCheck]
        return [*tools, *[authorNodeCheck] * self.has_orgs, authorEdgeCheck, paperEdgeCheck]


def benchmark(
    data: Path | None = None, tasks: int | None = None, task_file: Path | None = None
) -> Benchmark:
    """Uses the papers in `data`, or else generated ones."""
    backend = _build_backend(CitationGraphs(read_json_lines(data, Paper))) if data else None
    return DOMAIN.build_benchmark(backend, "local", tasks, task_file)


def _build_backend(graphs: CitationGraphs) -> Backend:
    def fetch_papers(call: ToolCaller, *papers: Paper) -> list[dict]:
        call("loadPaperNet")
        return [call("paperNodeCheck", paper.title) for paper in papers]

    def build_field_solver(name: str) -> Solver:
        return lambda call, paper, other: fetch_papers(call, paper)[0][name]

    def count_if_short(items: list[str]) -> int | None:
        return len(items) if 0 < len(items) <= 12 else None

    def count_references(call: ToolCaller, paper: Paper, other: Paper) -> int | None:
        call("loadPaperNet")
        return count_if_short(call("neighbourCheck", PAPER_GRAPH, paper.title))

    def count_joint_papers(call: ToolCaller, paper: Paper, other: Paper) -> int | None:
        call("loadAuthorNet")
        edge = call("authorEdgeCheck", paper.authors[0], paper.authors[1])
        return count_if_short(edge["collaborative_papers"])

    def find_most_cited(call: ToolCaller, paper: Paper, other: Paper) -> str | None:
        count, other_count = (node["n_citation"] for node in fetch_papers(call, paper, other))
        return None if count == other_count else (paper if count > other_count else other).title

    def list_coauthors(call: ToolCaller, paper: Paper, other: Paper) -> list[str] | None:
        first_author = fetch_papers(call, paper)[0]["authors"][0]
        call("loadAuthorNet")
        names = call("neighbourCheck", AUTHOR_GRAPH, first_author)
        return names if count_if_short(names) else None

    def get_organization(call: ToolCaller, paper: Paper, other: Paper) -> str:
        call("loadAuthorNet")
        return call("authorNodeCheck", paper.authors[0])["org"]

    def sample_candidate(solve: Solver, goal_format: str, rng: random.Random) -> TaskCandidate:
        paper, other = rng.choices(graphs.papers, k=2)
        goal = goal_format.format(paper.title, other.title, *paper.authors, "", "")
        return TaskCandidate(goal, lambda call: solve(call, paper, other))

    templates = [
        (build_field_solver("year"), 'In which year was "{0}" published? Answer with a number.'),
        (build_field_solver("authors"), 'Who wrote "{0}"? Answer with a list of names.'),
        (build_field_solver("venue"), 'Where was "{0}" published? Answer with the venue.'),
        (count_references, 'How many papers of PaperNet does "{0}" cite? Answer with a number.'),
        (
            count_joint_papers,
            "How many papers have {2} and {3} written together? Answer with a number.",
        ),
        (find_most_cited, 'Which has more citations, "{0}" or "{1}"? Answer with its title.'),
        (
            list_coauthors,
            'With whom has the first author of "{0}" ever written? Answer with a list of names.',
        ),
        (get_organization, "Where does {2} work? Answer with the organisation."),
    ]
    samplers = [functools.partial(sample_candidate, *template) for template in templates]
    return Backend(graphs.build_tools, samplers)


def _generate_backend(seed: int, count: int = 200) -> Backend:
    rng = random.Random(seed)
    universities = [f"University of {town}" for town in generate_names(rng, 12, word_count=1)]
    orgs = {name: rng.choice(universities) for name in generate_names(rng, count, word_count=2)}
    names, papers = list(orgs), []
    for index, subject in enumerate(generate_names(rng, count, word_count=2)):
        start = rng.randrange(count - 5)  # Adjacent names are frequent co-authors.
        authors = rng.sample(names[start : start + 5], rng.randint(1, 3))
        paper = Paper(
            title=f"A Theory of {subject}",
            authors=authors,
            doi=str(index),
            year=1995 + index // 8,
            venue=rng.choice(("Annals", "Letters", "Review", "Symposium")),
            n_citation=rng.randrange(300),
            references=[str(n) for n in rng.sample(range(index), min(index, rng.randrange(6)))],
            orgs={name: orgs[name] for name in authors},
        )
        papers.append(paper)
    return _build_backend(CitationGraphs(papers))


DOMAIN = Domain(
    name="academia",
    instructions="Answer a question about papers, one action at a time. Names must be exact.",
    principles=PRINCIPLES,
    generate_backend=_generate_backend,
    example_thought="I must load the papers, and then check this one.",
)

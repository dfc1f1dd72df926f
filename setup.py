"""Package layout. Metadata and dependencies are in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["cplcore", "cplcore.*"]), *find_packages("kernels")],
    # kernels/ must not become a package: it would shadow Hugging Face's `kernels`.
    package_dir={"cplcore": "cplcore", "cpl_kernels": "kernels/cpl_kernels"},
    package_data={
        "cplcore": ["py.typed", "recipes/shipped/*", "evaluation/templates/*"],
        "cpl_kernels": ["py.typed"],
    },
)

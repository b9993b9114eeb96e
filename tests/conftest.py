import pytest
import tiny
from hypothesis import settings

from interp_icl.cli import common
from interp_icl.cli.app import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture
def llama():
    return tiny.model("llama")


@pytest.fixture(params=list(tiny.CONFIGS))
def any_model(request):
    return tiny.model(request.param)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.hf_model("llama", max_position_embeddings=1024).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def runs_folder(tmp_path_factory):
    """For ``everything``, so that its calls are made once."""
    return tmp_path_factory.mktemp("runs")


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs a command line. It must have reserved every part that it delivers, and print at most 40 lines."""
    monkeypatch.chdir(tmp_path)
    deliver = common.deliver

    def checking(job, parts, *rest):
        def checked():
            report = job()
            assert set(report.results) <= set(parts)
            return report

        deliver(checked, parts, *rest)

    monkeypatch.setattr(common, "deliver", checking)

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        printed, said = capsys.readouterr()
        assert len((printed + said).split("\n")) <= 41
        return stop.value.code, printed, said

    return run

"""Tokens and keys as values, and as the files and commands that people use."""

import base64
import hashlib
import hmac
import json
import pickle
import random
import stat
import time

import pytest
import typer
from typer.testing import CliRunner

from newsreel.cli.keys import keys
from newsreel.cli.tokens import tokens
from newsreel.gateway.port.security import Security
from newsreel.model.errors import InvalidInputError, UnauthenticatedError
from newsreel.model.selector import parse_selector
from newsreel.wire.auth.credentials import Credentials
from newsreel.wire.auth.tokens import EVERY, UNCHECKED, Capability, Claims, Keys, key_id, new_key

KEY, OTHER_KEY = new_key(), new_key()
LATER = int(time.time()) + 86400


def by_hand(payload, algorithm="HS256", digest=hashlib.sha256):
    """A token made with no code of ours, nor the library that we use."""

    def part(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    body = b".".join(part(json.dumps(one).encode()) for one in ({"alg": algorithm}, payload))
    signature = hmac.digest(base64.b64decode(KEY), body, digest) if digest else b""
    return (body + b"." + part(signature)).decode()


@pytest.mark.parametrize(("algorithm", "digest"), [("HS256", "sha256"), ("HS384", "sha384")])
def test_a_token_in_gazettes_form_is_read(algorithm, digest):
    include = [{"name": "name", "value": "a/", "prefix": True}, {"name": "team"}]
    include.append({"name": "prefix", "value": "b/"})
    selector = {"include": {"labels": include}, "exclude": {"labels": None}}
    token = by_hand({"cap": 8 | 16 | 1 << 20, "sel": selector, "exp": LATER}, algorithm, digest)
    assert Keys(f"{OTHER_KEY},{KEY}").verify(token) == Claims(
        Capability.READ | Capability.APPEND, parse_selector("prefix=a/,team,prefix=b/"), LATER
    )


@pytest.mark.parametrize(
    ("token", "message"),
    [
        ("", "needs a token"),
        ("not a token", "not signed"),
        ("é.é.é", "not signed"),
        (by_hand({"cap": 8, "exp": LATER}, "none", None), "not signed"),
        (by_hand({"cap": 8, "exp": LATER}, "HS512", "sha512"), "not signed"),
        (by_hand({"cap": 8, "exp": LATER, "pad": "x" * 9000}), "at most 8000 bytes"),
        (by_hand({"cap": 8, "exp": 1}), "expired"),
        (by_hand({"cap": 8, "exp": LATER, "nbf": LATER}), "not valid yet"),
        (by_hand({"cap": 8, "exp": LATER, "iat": LATER}), "not valid yet"),
        (by_hand({"cap": 8}), "malformed"),
        (by_hand({"cap": -1, "exp": LATER}), "malformed"),
        (by_hand({"cap": 8, "exp": float("nan")}), "malformed"),
        (by_hand({"cap": 8, "exp": LATER, "sel": {"includes": {}}}), "malformed"),
        (by_hand({"cap": 8, "exp": LATER, "sel": "table=rides"}), "malformed"),
        (by_hand({"cap": 8, "exp": LATER, "reads": [""]}), "malformed"),
    ],
    ids=lambda value: value[:14],
)
def test_a_bad_token_is_refused_and_not_repeated(token, message):
    with pytest.raises(UnauthenticatedError, match=message) as refusal:
        Keys(KEY).verify(token)
    assert not token or token not in str(refusal.value)


def test_no_altered_token_gives_other_claims():
    rng, signer = random.Random(0), Keys(KEY)
    claims = Claims(Capability.READ, parse_selector("table=a,zone!=b"), LATER, "me", ("c/",))
    token, refused = signer.sign(claims), 0
    assert signer.verify(token) == claims
    for _ in range(1000):
        at = rng.randrange(len(token))
        try:
            altered = token[:at] + chr(rng.randrange(128)) + token[at + rng.randrange(2) :]
            assert signer.verify(altered) == claims
        except UnauthenticatedError:
            refused += 1
    assert refused > 900


def test_the_rollout_entry_admits_no_token_but_signs_and_verifies_none():
    rolling_out = Keys(f"AA== {KEY}")
    assert rolling_out.verify("") is UNCHECKED
    assert Keys(KEY).verify(rolling_out.sign(Claims(EVERY, expires=LATER)))
    with pytest.raises(InvalidInputError, match="holds no key"):
        Keys("AA==")
    with pytest.raises(InvalidInputError, match="AA=="):
        Security(auth_keys=f"AA== {KEY}").check_listen(":8080", loopback=False)


SAVINGS = {
    "plain": lambda text: text.encode(),
    "notepad": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "commented": lambda text: f"# für März\n\n  {text.strip()}  # newest".encode(),
    "quoted": lambda text: "\n".join(f'"{line}"' for line in text.split()).encode(),
}


@pytest.mark.parametrize("save", SAVINGS.values(), ids=list(SAVINGS))
def test_files_read_alike_however_they_were_saved(tmp_path, save):
    token = Keys(OTHER_KEY).sign(Claims(EVERY, expires=LATER))
    (tmp_path / "keys").write_bytes(save(f"{KEY}\n{OTHER_KEY}\n"))
    (tmp_path / "token").write_bytes(save(f"{token}\n"))
    assert Credentials(token_file=tmp_path / "token").bearer() == token
    run("keys", "promote", tmp_path / "keys", key_id(OTHER_KEY))
    assert Keys.watch(None, tmp_path / "keys").get().words == [OTHER_KEY, KEY]


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16-le", "utf-16-be"])
def test_a_file_in_another_encoding_is_refused(tmp_path, encoding):
    (tmp_path / "keys").write_bytes(f"{KEY}\n# für März\n".encode(encoding))
    with pytest.raises(InvalidInputError, match=r"keys:[12]: this is not UTF-8 text"):
        Keys.watch(None, tmp_path / "keys")


def test_secrets_show_in_no_repr_or_error(tmp_path):
    token = Keys(KEY).sign(Claims(EVERY, expires=LATER))
    credentials = Credentials(token=token, auth_keys=KEY)
    assert pickle.loads(pickle.dumps(credentials)).bearer() == credentials.bearer() == token
    shown = [repr(credentials), repr(Security(auth_keys=KEY, token=token)), repr(Keys(KEY))]
    for mistake in (
        Credentials(token=KEY).bearer,
        Credentials(token_file=token).bearer,
        Credentials(auth_keys_file=KEY).bearer,
        Credentials(auth_keys=f"{KEY}!").bearer,
        Credentials(auth_keys=token).bearer,
    ):
        with pytest.raises(InvalidInputError) as error:
            mistake()
        shown.append(str(error.value))
    assert not [text for text in shown if KEY[:12] in text or token[-12:] in text]


def run(*arguments, input=None, status=0):
    app = typer.Typer(rich_markup_mode=None)
    app.add_typer(keys, name="keys")
    app.add_typer(tokens, name="tokens")
    unset = dict.fromkeys(("NEWSREEL_AUTH_KEYS", "NEWSREEL_AUTH_KEYS_FILE"))
    result = CliRunner().invoke(app, [*map(str, arguments)], input, unset, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return (result.stderr if status else result.stdout).strip()


def test_commands_rotate_a_key(tmp_path):
    file = tmp_path / "keys"
    make = ("tokens", "create", "--everything", "--auth-keys-file", file)
    check = ("tokens", "show", "-", "--auth-keys-file", file)
    run("keys", "create", file)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    old_id, old = key_id(file.read_text().strip()), run(*make)
    file.chmod(0o640)
    new_id = run("keys", "add", file)
    with pytest.raises(InvalidInputError, match="Promote another"):
        run("keys", "remove", file, old_id)
    run("keys", "promote", file, new_id)
    assert run("keys", "list", file).split()[2::4] == [new_id, old_id]
    listed = map(json.loads, run("keys", "list", file, "-o", "jsonl").splitlines())
    assert [(key["id"], key["signs"]) for key in listed] == [(new_id, True), (old_id, False)]
    new = run(*make)
    assert json.loads(run(*check, "-o", "jsonl", input=new))["can"] == ["list", "read"]
    assert "everything" in run(*check, input=old)
    run("keys", "remove", file, old_id)
    assert "list,read" in run(*check, input=new)
    with pytest.raises(UnauthenticatedError):
        run(*check, input=old)
    with pytest.raises(InvalidInputError, match="exists"):
        run("keys", "create", file)
    assert stat.S_IMODE(file.stat().st_mode) == 0o640


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "say what the token covers"),
        (("-l", ""), "say what the token covers"),
        (("--table", "a", "-l", "team=b"), "say what the token covers"),
        (("--table", ""), "table name"),
        (("--prefix", "/"), "--prefix"),
        (("--table", "recovery"), "every table or application"),
        (("--everything", "--can", "reed"), "Did you mean 'read'"),
        (("--everything", "--ttl", "0s"), "--ttl"),
        (("--everything",), "needs a key"),
    ],
)
def test_no_slip_makes_a_wide_token(options, message):
    assert message in run("tokens", "create", *options, status=2)

"""Secrets are hidden in every form, and what only looks like one is kept."""

import re

import pytest

from ddpdoctor.output.secrets import without_secrets

SECRET = "Zq7wLm2Rt9xK"
# § marks the secret, and «» anything else that goes with it.
HIDDEN = {
    "names": [
        '{"api_key":"§"}',
        "hf_token   = §",
        "password=b'§'",
        '"SecretAccessKey": "§"',
        "AccountName=a;AccountKey=§;EndpointSuffix=b",
        r"{\"client_secret\": \"§\"}",
        "os.environ['HF_TOKEN'] = '§'",
        "os.environ.setdefault('HF_TOKEN', '§')",
        'token: Optional[str] = "§"',
        "PGPASSWORD=«a,b;c&»§ psql",
        "password='«two \\' words »§' next",
        "password = “§”",
        'password="§',
        "password=SecretStr('§')",
        "SECRET_KEY_BASE:\t§",
        "HF_TOKEN_READ=§",
        "<password>§</password>",
        "--hub-token   § --lr 1",
        "--hub-token \\\n  §",
        "['--password', '§']",
        "add_argument('--token', type=str, default='§')",
        "ENV WANDB_API_KEY §",
        "Invalid API key §",
        "Client(key='§')",
        "dbpass=§",
        "password: «correct horse, battery »§",
        "db_password = «correct horse »§  # staging",
        "{user: bob, password: «correct horse »§, lr: 1}",
        "{passphrase: «correct horse »§}",
        "app.properties:3: db.password=«correct horse »§",
        "--password=§ train.py",
        f"cache_key='{'a ' * 200}password=§ {'b ' * 200}'",
        f"token=«{'a' * 500}»§",
    ],
    "URLs": [
        "https://«bob:a/b»§@host.org/x",
        "https://«bob:12/»§@host.org/x",
        "https://«bob:p@ss#»§@host.org/x",
        "git+https://§@github.com/a/b.git@main",
        "redis://«:»§@cache:6379,redis://«:»§@other:6379",
        "https://«bob:»§«…»",
        "proxy bob:§@proxy.corp:3128",
        "https://a.org/b?sv=1&sig=§&se=2",
        "https://a.org/b?key=§",
        "https://a.org/b?X-Amz-Signature=§",
        "https://hooks.slack.com/services/«T0/B0/»§",
        "Max retries exceeded with url: /services/«T01ABCDEF/B02ABCDEF/»§",
        "Max retries exceeded with url: /bot«123456789:AAHZq8vT3xLm9Pw2Rk7Y»§/sendMessage",
    ],
    "headers": [
        "Authorization: Token §",
        "{'Authorization': 'Custom §'}",
        "headers['authorization'] = '§'",
        "Proxy-Authorization: Digest «user=bob, response=»§",
        "Bearer §",
        "X-Api-Key: §",
        "Cookie: «a=b; c=»§",
    ],
    "commands": [
        "wandb login § status=1",
        "wandb login --relogin --host https://w.org § && python train.py",
        "run(['wandb', 'login', '§'], check=True)",
        '[\n  "wandb",\n  "login",\n  "§",\n]',
        "on the login node: bash -c 'wandb login §'",
        "hf auth login --token §",
        "docker login nvcr.io -u bob -p §",
        "echo § | docker login --password-stdin",
        "sshpass -p '§' ssh",
        "mysql -p§",
        "curl -s -u «bob:»§ https://a.org",
        "curl -fsSLu «bob:»§ https://a.org",
        "curl --user=«bob:»§ https://a.org",
        "aws configure set aws_secret_access_key §",
        "huggingface_hub.login('§')",
        "get(url, auth=('bob', '§'))",
        "machine a.org login bob password §",
    ],
    "shapes": ["got «hf_»§«abcdefgh»", "-----BEGIN RSA PRIVATE KEY----- «MIIEow»§ -----END", "…ken=§ failed"],
}
KEPT = {
    "names": [
        "eos_token: 50256, pad_token='[PAD]', bos_token_id=1, max_tokens=5, token = 17",
        "for key: store_based_barrier_key:1 (world_size=4), key '/default_pg/0//cuda//0'",
        "KeyError: 'layer1_conv2d'",
        "Missing key(s) in state_dict: 'module.fc1.weight', key_padding_mask=mask",
        "load(token=args.token, api_key=api_key, password=getpass(), secret=None)",
        "token = os.environ['HF_TOKEN']",
        "set DDPDOCTOR_TOKEN to the same text; death_sig: Signal; members_key = prefix + 'n'",
        "def load(token: str, key=lambda x: x)",
        "HF_TOKEN=$HF_TOKEN API_KEY=\"${API_KEY}\" f'--token {token}'",
        "--password-file /run/pw --use-auth-token --lr 1 NCCL_IB_PKEY=0x7fff PWD=/work",
        "TOKENIZERS_PARALLELISM=false tokenizer=gpt2, the token is missing",
        "ssh -o PasswordAuthentication=no node1",
    ],
    "URLs": [
        "git+https://github.com/a/b.git@main ssh://git@github.com/a/b",
        "https://a.org:8080/@scope/x.y tcp://{addr}:{port} env://?use_libuv=0&rank=1",
        "tcp://localhost:29500",
    ],
    "headers": ["Bearer token is missing", "Basic configuration", "{'Authorization': f'Bearer {token}'}"],
    "commands": ["run wandb login to log in", "wandb login $KEY", "ssh login -v", "docker login nvcr.io", "mkdir -p x"],
    "shapes": ["hf_hub_download_with_retries()", "…/torch/distributed/distributed_c10d.py"],
}


def flat(forms):
    return [pytest.param(form, id=f"{kind}-{index}") for kind in forms for index, form in enumerate(forms[kind])]


@pytest.mark.parametrize("form", flat(HIDDEN))
def test_a_secret_is_hidden_and_nothing_around_it(form):
    text = form.replace("§", SECRET).replace("«", "").replace("»", "")
    assert without_secrets(text) == re.sub("(?:«[^»]*»)?§(?:«[^»]*»)?", "<hidden>", form)


@pytest.mark.parametrize("form", ["password: {}", "Config(api_key={}, lr=1)", "--token {}", "wandb login {}"])
@pytest.mark.parametrize("secret", ["swordfish", "my_secret", "john.doe", "12345678", "$ecret99"])
def test_a_secret_need_not_look_random(form, secret):
    assert without_secrets(form.format(secret)) == form.format("<hidden>")


def test_a_dotted_name_is_enough_to_hide_a_plain_password():
    assert without_secrets("db.pass=swordfish") == "db.pass=<hidden>"


@pytest.mark.parametrize("text", flat(KEPT))
def test_what_only_looks_like_a_secret_is_kept(text):
    assert without_secrets(text) == text


@pytest.mark.parametrize("words", [["wandb", "login"], ["train.py", "--api-key"], ["a\nb", "sshpass", "-p"]])
def test_a_secret_in_a_list_of_words_is_hidden(words):
    assert without_secrets({"command": [*words, SECRET]}) == {"command": [*words, "<hidden>"]}


def test_the_value_of_a_secret_variable_is_hidden_wherever_it_stands(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "plain-looking")
    monkeypatch.setenv("EOS_TOKEN", "end-of-text")
    assert without_secrets("got plain-looking and end-of-text") == "got <hidden> and end-of-text"

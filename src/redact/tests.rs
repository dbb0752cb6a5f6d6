//! Tables of what is and is not a secret, and the properties that hold for any text.

use proptest::prelude::*;
use serde_json::json;

use super::*;

const VALUE: &str = "plum/Tr33\\n\"é😀 orchard";
/// Tokens are put together here, so that no scanner takes this file for a leak.
const BODY: &str = "q7Zk2Xw9Lm4Pv8Rt1Yb6Nc3Hd5Jf0GsAeUiO";

fn knowing(values: &[&str]) -> Redactor {
    let mut known = Known::default();
    values.iter().for_each(|value| known.add(value.as_bytes()).unwrap());
    Redactor::knowing(known)
}

fn copied(redactor: &Redactor, text: &str) -> (String, u64) {
    let mut out = Vec::new();
    let count = redactor.copy(text.as_bytes(), &mut out).unwrap();
    (String::from_utf8(out).unwrap(), count)
}

/// `text` as it is, in JSON, and in JSON within JSON.
fn nestings(text: &str) -> [String; 3] {
    let once = json!({"text": text}).to_string();
    [text.to_owned(), json!([once]).to_string(), once]
}

#[test]
fn secrets_go_and_what_is_around_them_stays() {
    let prefixes = "sk-ant-api03- sk-proj- gsk_ xai- hf_ ghp_ github_pat_ glpat- AIza ya29. xoxb- \
                    npm_ pypi- sk_live_ whsec_ eyJhbGciOiJub25lIn0.e30.";
    let tokens = prefixes.split(' ').map(|prefix| format!("{prefix}{BODY}"));
    let own = [format!("AKIA{}", "Q7ZK".repeat(4)), format!("stockade-{}", "0a".repeat(24))];
    let mut cases: Vec<_> = tokens.chain(own).map(|token| ("one\n@. Two", token)).collect();
    cases.extend([
        ("\u{1b}[32m@\u{1b}[0m", format!("ghp_{BODY}")),
        ("curl -H 'Authorization: Bearer @' x", BODY.into()),
        ("authorization: Basic @", "dXNlcjpodW50ZXIyMg==".into()),
        ("postgres://app:@\u{40}db:5432/x", "swordfish".into()),
        ("export API_KEY=@\nnext", BODY.into()),
        ("aws_secret_access_key = @", format!("/{BODY}+a")),
        ("{\"password\": \"@\", \"n\": 1}", "hunter2(!)".into()),
        ("{'clientSecret':'@'}", BODY.into()),
        ("  password: @\n", "hunter22".into()),
        ("/x?access_token=@&page=2", BODY.into()),
        ("before@after", VALUE.into()),
        ("API_KEY_PROD=@\n", BODY.into()),
        ("STRIPE_KEY_LIVE_2='@'", BODY.into()),
        ("DB_PASSWORD_STAGING=@", "hunter22".into()),
        ("{\"apiKeyProd\": \"@\"}", BODY.into()),
        ("TOKEN2=@", BODY.into()),
        ("password = \"@\" # ours", "correct horse battery".into()),
        ("JWT_SECRET='@'", "plums at dusk".into()),
        ("{'passphrase': \"@\"}", "it's-a-plum".into()),
        ("https://@\u{40}host/r.git", BODY.into()),
        ("https://@:\u{40}host/r.git", "9f86d081884c7d659a2feaa0".into()),
        ("postgres://app:@\u{40}db/x", "sword/fi#sh?".into()),
        ("curl -s -u me:@ https://host", "swordfish".into()),
        ("curl --user='me:@' https://host", "sword fish".into()),
        ("curl https://host -sSu @:", BODY.into()),
        ("curl -uadmin:@", "admin".into()),
        ("login --password @ --verbose", "hunter22".into()),
        ("machine host login me password @\n", "swordfish".into()),
        ("\u{1b}[31m\u{1b}[KAPI_KEY\u{1b}[m\u{1b}[K=@\u{1b}[m", BODY.into()),
        ("\u{1b}[1;34m\"token\"\u{1b}[0m: \u{1b}[0;32m\"@\"\u{1b}[0m", BODY.into()),
        ("\u{1b}[31m@ x", format!("gh\u{1b}[m\u{1b}[Kp_{BODY}")),
        ("x\u{1b}[31m@", format!("ghp_{BODY}")),
        ("a @ b", VALUE.replace("Tr", "\u{1b}[1mTr\u{1b}(B\u{1b}[m")),
        ("/x?q=@&r=%20", "plum%2FTr33%5Cn%22%C3%A9%F0%9F%98%80%20orchard".into()),
        ("q=@&r=1", "plum/Tr33%5cn%22%c3%a9%f0%9f%98%80+orchard".into()),
    ]);
    for (around, secret) in cases {
        let [with, without] = [&secret, MARK].map(|it| nestings(&around.replacen('@', it, 1)));
        for (with, without) in with.iter().zip(without) {
            assert_eq!(knowing(&[VALUE]).text(with), without);
            assert_eq!(copied(&knowing(&[VALUE]), with), (without.clone(), 1));
            assert_eq!(copied(&knowing(&[VALUE]), &without), (without, 0));
        }
    }
}

#[test]
fn code_hashes_ids_and_counts_stay() {
    let ordinary = r#"{"input_tokens": 123456789012, "max_token": 12345678901234, "key": "a1b2c3d4e5f6a7b8"}
        ses_5f0c9a7e41d2486b9c3e07aa12bd64f8 toolu_01A09q90qw90lq917835lq9 stockade-0.1.0
        "prompt_cache_key":"cbdd5b92-53ac-4053-82ec-3dc81270997f" "apiKeySource":"ANTHROPIC_API_KEY"
        sha256:9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08
        let token = base64url_token; password = sha256(input); secret: Option<String>, Token::Utf8Error
        private_key: ed25519.Ed25519PrivateKey, token = nextRefreshToken
        API_KEY=$OPENAI_API_KEY TOKEN=${{ secrets.TOKEN }} PASSWORD=******** SSH_KEY=~/.ssh/id_rsa
        "password": "Password", api_key="your-api-key-here", token: process.env.GITHUB_TOKEN
        task-9f86d081884c7d659a2feaa0c55ad015 sk-learn-model-selection-v2 npm_config_user_agent_string_of_the_client
        Bearer authentication, Bearer YOUR_ACCESS_TOKEN_HERE, https://host:8080/a@b ssh://git@host:22/x
        TOKEN_URL=https://host/oauth2/token API_KEY_FILE=keys/prod-2026.txt AUTH_PROVIDER=google-oauth2
        "token_sha256": "9f86d081884c7d659a2feaa0c55ad015", secretName: app-7f9c6d5b84-x2x9z, tokenBudget = MAX_BUDGET_2
        ask("Password: ") + name("x y"), "password": "Enter your password", PASSWORD="${{ secrets.DB }}"
        curl -u "$USER:$PASS" host; date -u +%H:%M; docker run -u 1000:1000; login --password-stdin <file
        https://git@host/x https://first.last@host http://[::1]:80/a@b http://host:${PORT}/@scope/x 50%25+more
        sha384-q7Zk2Xw9Lm4Pv8Rt1Yb6Nc3Hd5Jf0GsAeUiOq7Zk2Xw9Lm4Pv8Rt1Yb6Nc3Hd5Jf
        https://user:${PASSWORD}@host ASIAN if pem.starts_with("-----BEGIN PRIVATE KEY-----") { postgres }"#;
    for text in nestings(ordinary) {
        assert_eq!(knowing(&[VALUE, "postgres", "1"]).text(&text), text);
    }
}

#[test]
fn a_key_block_goes_line_by_line() {
    let block = |line: &str, last: &str| {
        let edge = |word| format!("-----{word} RSA PRIVATE KEY-----");
        [edge("BEGIN"), line.into(), line.into(), last.into(), edge("END")]
    };
    let (with, without) = (block(&BODY.repeat(2), "Zk2Xw9=="), block(MARK, MARK));
    for sign in ["", "+", "    12\t", "12→"] {
        let text =
            |lines: &[String]| lines.iter().map(|it| format!("{sign}{it}\n")).collect::<String>();
        assert_eq!(knowing(&[]).text(&text(&with)), text(&without));
    }
    let mut lines = json!(with);
    knowing(&[]).json(&mut lines);
    assert_eq!(lines, json!(without));
}

#[test]
fn key_lines_go_without_their_heading_and_a_certificate_stays() {
    for width in [64, 70] {
        let line = &BODY.repeat(2)[..width];
        for sign in ["", "+", "-", "    12\t", "keys/server.pem:3:"] {
            let text = |lines: &[&str]| {
                nestings(&lines.iter().map(|it| format!("{sign}{it}\n")).collect::<String>())
            };
            let end = "-----END PRIVATE KEY-----";
            for (with, without) in [
                (&[line][..], &[MARK][..]),
                (&[line, line, "Zk2Xw9==", "$ ls"], &[MARK, MARK, MARK, "$ ls"]),
                (&[line, BODY, end], &[MARK, MARK, end]),
                (&[line, "Zk2Xw9Lm", line], &[MARK, MARK, MARK]),
                (&[BODY, end], &[MARK, end]),
            ] {
                assert_eq!(text(with).map(|it| knowing(&[]).text(&it).into_owned()), text(without));
            }
            for public in text(&["-----BEGIN CERTIFICATE-----", line, line, line, line, "Zk=="]) {
                assert_eq!(knowing(&[]).text(&public), public);
            }
        }
    }
}

/// Each text is so long that a search in quadratic time would take many minutes.
#[test]
fn a_text_full_of_openings_is_searched_to_its_end() {
    let line = format!("{}\n", &BODY.repeat(2)[..64]);
    let openings = ["x://a:b/", "curl -u ", " --token", "password='", "A_KEY_B=", "\u{1b}[1", "%2"];
    for opening in openings.into_iter().chain(["-----END PRIVATE KEY-----", &line]) {
        let text = format!("{}\n ghp_{BODY}", opening.repeat((1 << 18) / opening.len()));
        assert!(knowing(&[]).text(&text).ends_with(MARK), "{opening}");
    }
}

#[test]
fn a_secret_that_was_cut_short_goes() {
    for (lead, secret) in
        [("a ", VALUE), ("a ", &format!("ghp_{BODY}")), ("API_KEY=", BODY), ("x://u:", BODY)]
    {
        for kept in 8..secret.len() {
            let text = crate::text::clip(&format!("{lead}{secret}"), lead.len() + kept);
            let redacted = knowing(&[VALUE]).text(&text).replace('\\', "");
            assert_eq!(redacted, format!("{lead}{MARK}…"));
        }
    }
}

#[test]
fn every_spelling_of_an_escape_is_seen_through() {
    let spelled: String = VALUE.encode_utf16().map(|unit| format!("\\u{unit:04X}")).collect();
    let spelled = spelled.replace("\\u005C\\u006E", "\\\\n").replace("\\u002F", "\\/");
    assert_eq!(
        copied(&knowing(&[VALUE]), &format!("[\"{spelled}\"]")).0,
        json!([MARK]).to_string()
    );
}

#[test]
fn a_secret_goes_wherever_the_window_ends() {
    let secrets = format!("{VALUE} API_KEY={BODY} ");
    for edge in [WINDOW - MARGIN, WINDOW] {
        for before in [15, 45] {
            let line = |middle: &str| {
                json!([format!("{}{middle}.", " ".repeat(edge - before)), " ".repeat(MARGIN)])
            };
            let expected = line(&format!("{MARK} API_KEY={MARK} ")).to_string();
            assert!(copied(&knowing(&[VALUE]), &line(&secrets).to_string()) == (expected, 2));
        }
    }
}

#[test]
fn what_one_string_opens_does_not_take_the_next() {
    let line = format!("{}\n", &BODY.repeat(2)[..64]);
    for opening in ["password='", "use `password=`", "curl -u 'me:", &line] {
        let mut value = json!({"a": opening, "b": "0f".repeat(32), "c": "it's `here` now"});
        let expected = value.clone();
        knowing(&[]).json(&mut value);
        assert_eq!([&value["b"], &value["c"]], [&expected["b"], &expected["c"]]);
    }
}

#[test]
fn a_number_is_a_secret_in_text_and_a_count_in_json() {
    let (redactor, mut value) = (knowing(&["20261225"]), json!({"n": 20261225, "s": "20261225"}));
    redactor.json(&mut value);
    assert_eq!(value, json!({"n": 20261225, "s": MARK}));
    assert_eq!(copied(&redactor, "[card]\npin = 20261225").0, format!("[card]\npin = {MARK}"));
}

#[test]
fn a_cut_takes_no_more_than_a_word_for_a_value_that_is_one() {
    let redactor = knowing(&["orchard-plum-at-dusk"]);
    assert_eq!(redactor.text("orchard-x y… orchard-pl…"), format!("orchard-x y… {MARK}…"));
}

proptest! {
    #[test]
    fn json_keeps_its_shape(picks in prop::collection::vec(prop::collection::vec(0..22usize, 0..8), 3)) {
        let across = "tail\",\"head";
        let parts = [VALUE, BODY, "\\", "\"", "\n", "…", "token=", "ghp_", "x://u:", "@", "tail", "head", "\u{1}", "u00", "Bearer ", "-----BEGIN PRIVATE KEY-----", "\u{1b}[m", "%5C", "password=", " ", "curl -u a:", "'"];
        let strings: Vec<String> = picks.iter().map(|it| it.iter().map(|&at| parts[at]).collect()).collect();
        let (text, _) = copied(&knowing(&[VALUE, across]), &json!(strings).to_string());
        let after: Vec<String> = serde_json::from_str(&text).unwrap();
        prop_assert_eq!(after.len(), 3);
        prop_assert!(!after.concat().contains(VALUE));
    }
}

#[test]
fn a_secret_with_a_form_feed_or_a_backspace_is_found_in_json() {
    let secret = "Z9qa\u{c}\u{8}7Xw4Lm";
    for text in nestings(secret) {
        assert_eq!(copied(&knowing(&[secret]), &text).1, 1, "{text}");
    }
}

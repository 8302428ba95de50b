//! Splits an example into its commands, without running any of it. It knows as much of the shell as examples use.

use std::iter::Peekable;
use std::str::CharIndices;

/// What stands for the value of a variable or a substitution. Most flags take it.
const UNKNOWN: char = '1';

/// A line, with those that continue it.
#[derive(Debug, Default)]
pub struct Statement {
    pub text: String,
    /// The words of each, without assignments and redirections. Those in a substitution come first.
    pub commands: Vec<Vec<String>>,
    pub is_background: bool,
}

impl Statement {
    /// The arguments of each command that runs ohm, however it is started.
    pub fn calls(&self) -> impl Iterator<Item = &[String]> {
        self.commands.iter().filter_map(|words| {
            let is_ohm = |word: &String| word == "ohm" || word.ends_with("/ohm") && !word.contains('=');
            let at = match &*words[0] {
                "cargo" if words[1] == "run" && !words.contains(&"--example".into()) => {
                    words.iter().position(|word| word == "--")?
                }
                "sudo" | "ssh" | "env" | "exec" | "nohup" | "time" | "do" | "then" => {
                    let is_subcommand = |word: &String| word.chars().all(|c| c.is_ascii_lowercase());
                    // `sudo -u ohm ohm jobs`, but not `sudo chown ohm file`.
                    (1..words.len() - 1).find(|at| {
                        let is_wrapping = |word: &String| word.starts_with('-') || word.contains('=');
                        let may_precede = |before: usize| {
                            is_wrapping(&words[before])
                                || words[before - 1] == "-u"
                                || words[before - 1] == "ssh"
                        };
                        is_ohm(&words[*at])
                            && words[at - 1] != "-u"
                            && is_subcommand(&words[at + 1])
                            && (1..*at).all(may_precede)
                    })?
                }
                _ => is_ohm(&words[0]).then_some(0)?,
            };
            Some(&words[at + 1..])
        })
    }
}

pub fn statements(script: &str) -> Vec<Statement> {
    let (mut scanner, mut statements) = (Scanner(script.char_indices().peekable()), Vec::new());
    while let Some(&(start, _)) = scanner.0.peek() {
        let mut statement = Statement::default();
        scanner.read_commands(&mut statement, '\n');
        statement.text = script[start..scanner.0.peek().map_or(script.len(), |(end, _)| *end)].trim().into();
        if !statement.text.is_empty() && !statement.text.starts_with('#') {
            statements.push(statement);
        }
    }
    statements
}

struct Scanner<'a>(Peekable<CharIndices<'a>>);

impl Scanner<'_> {
    fn take(&mut self, is_wanted: impl Fn(char) -> bool) -> Option<char> {
        self.0.next_if(|(_, c)| is_wanted(*c)).map(|(_, c)| c)
    }

    fn take_all(&mut self, is_wanted: impl Fn(char) -> bool) -> String {
        std::iter::from_fn(|| self.take(&is_wanted)).collect()
    }

    fn read_commands(&mut self, statement: &mut Statement, end: char) {
        let (mut words, mut here_document) = (Vec::<String>::new(), None);
        loop {
            self.take_all(|c| c == ' ');
            if self.take(|c| c == '#').is_some() {
                self.take_all(|c| c != '\n');
            }
            let redirection = self.take_all(|c| "<>".contains(c));
            if !redirection.is_empty() {
                self.take_all(|c| " &".contains(c));
                let target = self.read_word(statement);
                here_document = here_document.or((redirection == "<<").then_some(target));
            } else if self.0.peek().is_some_and(|(_, c)| !"\n|&;()".contains(*c)) {
                let word = self.read_word(statement);
                let is_assignment = words.is_empty() && word.contains('=');
                let is_descriptor = word == "2" && self.0.peek().is_some_and(|(_, c)| *c == '>');
                words.extend((!word.is_empty() && !is_assignment && !is_descriptor).then_some(word));
            } else {
                statement.commands.extend(Some(std::mem::take(&mut words)).filter(|words| !words.is_empty()));
                match &*self.take_all(|c| "|&;".contains(c)) {
                    "" if self.take(|_| true).is_none_or(|c| c == end) => break,
                    "&" => statement.is_background = true,
                    "|" | "&&" | "||" => _ = self.take_all(char::is_whitespace),
                    _ => {}
                }
            }
        }
        while let Some(last) = &here_document
            && (self.take_all(|c| c != '\n') != *last) & self.take(|_| true).is_some()
        {}
    }

    fn read_word(&mut self, statement: &mut Statement) -> String {
        let (mut word, mut is_quoted) = (String::new(), false);
        while let Some(c) = self.take(|c| is_quoted || !" \n|&;()<>".contains(c)) {
            match c {
                '"' => is_quoted = !is_quoted,
                '\'' if !is_quoted => {
                    word += &self.take_all(|c| c != '\'');
                    self.take(|_| true).expect("a quote is not closed");
                }
                '\\' => word.extend(self.take(|_| true).filter(|c| *c != '\n')),
                '$' => {
                    match self.take(|c| "({".contains(c)) {
                        Some('(') => self.read_commands(statement, ')'),
                        Some(_) => _ = (self.take_all(|c| c != '}'), self.take(|_| true)),
                        None => _ = self.take_all(|c| c.is_alphanumeric() || c == '_'),
                    }
                    word.push(UNKNOWN);
                }
                c => word.push(c),
            }
        }
        assert!(!is_quoted, "a quote is not closed");
        word
    }
}

#[test]
fn every_call_is_found_wherever_it_stands() {
    let script = r#"
# ohm comment
ls | ohm a --b 'c; d' "$(ohm e)" 2>&1 > f; X=y ohm g \
  h &   # ohm comment
cat > i <<END
ohm text
END
sudo -u ohm OHM_DIR=/j/ohm ohm k $L && sudo chown ohm m &&
  cargo run --release -- n
"#;
    let statements = statements(script);
    let calls = statements.iter().flat_map(Statement::calls).map(|words| words.join(","));
    assert_eq!(Vec::from_iter(calls), ["e", "a,--b,c; d,1", "g,h", "k,1", "n"]);
    assert_eq!(
        Vec::from_iter(statements.iter().map(|statement| statement.is_background)),
        [true, false, false]
    );
}

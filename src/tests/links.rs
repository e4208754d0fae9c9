//! Every link in the manual leads to a file, and to a heading in it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use regex::Regex;

fn pages(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { pages(&path) } else { vec![path] }).collect()
}

/// As GitHub derives it.
fn anchor(heading: &str) -> String {
    let kept = heading.trim_start_matches(['#', ' ']).chars().filter(|c| c.is_alphanumeric() || " -_".contains(*c));
    kept.collect::<String>().replace(' ', "-").to_lowercase()
}

#[test]
fn no_link_is_broken() {
    let (link, mut broken, mut count) = (Regex::new(r"\]\(([^):#]*)(?:#([^)]*))?\)").unwrap(), Vec::new(), 0);
    for page in pages("docs".as_ref()).into_iter().chain(["README.md".into(), "SECURITY.md".into()]) {
        for link in link.captures_iter(&fs::read_to_string(&page).unwrap()) {
            let target = if link[1].is_empty() { page.clone() } else { page.with_file_name(&link[1]) };
            let text = fs::read_to_string(&target).unwrap_or_default();
            let has_heading = |wanted: &str| text.lines().any(|line| line.starts_with('#') && anchor(line) == wanted);
            if !target.exists() || link.get(2).is_some_and(|wanted| !has_heading(wanted.as_str())) {
                broken.push(format!("{}: {}", page.display(), &link[0]));
            }
            count += 1;
        }
    }
    assert!(broken.is_empty() && count > 100, "of {count} links, these are broken: {broken:#?}");
}

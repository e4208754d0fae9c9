//! Where kubectl finds its kubeconfig, and the files that one names.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use kube::{Config, config::Kubeconfig};

use super::{Error, config, merge, parse};

/// From the given file, `$KUBECONFIG`, `~/.kube/config`, and last the pod's ServiceAccount.
pub fn load(file: Option<&Path>, context: Option<&str>) -> Result<Config> {
    let listed = env::var_os("KUBECONFIG").filter(|paths| !paths.is_empty());
    let paths: Vec<PathBuf> = match (file, &listed) {
        (Some(path), _) => vec![path.to_owned()],
        (None, Some(paths)) => env::split_paths(paths).collect(),
        (None, None) => env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
    };
    let mut merged = None;
    for path in paths.iter().filter(|path| file.is_some() || path.exists()) {
        let added = match read(path) {
            Err(Error::Empty) if file.is_none() => continue,
            next => next.and_then(|next| merge(merged.take().unwrap_or_default(), next)),
        };
        merged = Some(added.with_context(|| format!("cannot use the kubeconfig {}", path.display()))?);
    }
    let Some(mut merged) = merged else {
        let in_pod = Config::incluster().ok().filter(|_| listed.is_none() && context.is_none());
        let places = Vec::from_iter(paths.iter().map(|path| path.display().to_string())).join(" or ");
        return in_pod.with_context(|| {
            format!("there is no kubeconfig at {places}. Name the management cluster's with --kubeconfig")
        });
    };
    merged.current_context = context.map(Into::into).or(merged.current_context);
    config(&merged).map_err(|error| match error {
        Error::NoCurrentContext | Error::Missing("context", _) => {
            let contexts = Vec::from_iter(merged.contexts.iter().map(|context| context.name.as_str())).join(", ");
            anyhow!("cannot use the kubeconfig: {error}. Its contexts: {contexts}")
        }
        _ => anyhow!("cannot use the kubeconfig: {error}"),
    })
}

/// Reads the file once, since it may be a pipe.
fn read(path: &Path) -> Result<Kubeconfig, Error> {
    let content = fs::read(path).map_err(|error| Error::File("it".into(), error))?;
    Ok(resolve_paths(parse(&content)?, path))
}

/// The files that a kubeconfig names are relative to the directory of its own `file`.
pub fn resolve_paths(mut kubeconfig: Kubeconfig, file: &Path) -> Kubeconfig {
    let file = std::path::absolute(file).unwrap_or_else(|_| file.to_owned());
    let clusters = kubeconfig.clusters.iter_mut().filter_map(|named| named.cluster.as_mut());
    let mut paths: Vec<_> = clusters.filter_map(|cluster| cluster.certificate_authority.as_mut()).collect();
    for user in kubeconfig.auth_infos.iter_mut().filter_map(|named| named.auth_info.as_mut()) {
        paths.extend([&mut user.client_certificate, &mut user.client_key, &mut user.token_file].into_iter().flatten());
        // A bare binary name is looked up on PATH.
        paths.extend(user.exec.as_mut().and_then(|exec| exec.command.as_mut()).filter(|name| name.contains('/')));
    }
    for path in paths {
        *path = file.with_file_name(&*path).to_string_lossy().into_owned();
    }
    kubeconfig
}

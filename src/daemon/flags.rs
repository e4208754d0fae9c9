//! Command lines as they were written for v0.5.0's Go binaries.

use std::ffi::OsString;

use clap::{Arg, ArgAction, Command, builder::BoolishValueParser};

/// klog's and controller-runtime's flags, which are accepted so that old unit files keep working.
const IGNORED_SWITCHES: [&str; 6] =
    ["add_dir_header", "alsologtostderr", "logtostderr", "one_output", "skip_headers", "skip_log_headers"];
const IGNORED_OPTIONS: [&str; 8] = [
    "feature-gates",
    "log_backtrace_at",
    "log_dir",
    "log_file",
    "log_file_max_size",
    "log_flush_frequency",
    "stderrthreshold",
    "vmodule",
];

#[derive(clap::Args, Debug)]
pub struct LogFlags {
    /// How much to log, to standard error: 4 or more adds debug messages
    #[arg(short = 'v', long = "v", global = true, value_name = "LEVEL", default_value_t = 0)]
    pub verbosity: u8,

    /// The form of the log: json writes one object on each line
    #[arg(long, global = true, value_enum, value_name = "FORMAT", default_value_t = LogFormat::Text)]
    pub logging_format: LogFormat,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// Adds the ignored flags, and lets each switch take a value as Go's do: `--switch=false`.
pub fn go_switches(command: Command) -> Command {
    let ignored = |name: &'static str| Arg::new(name).long(name).hide(true);
    command
        .args(IGNORED_SWITCHES.map(|name| ignored(name).action(ArgAction::SetTrue)))
        .args(IGNORED_OPTIONS.map(ignored))
        .args_override_self(true)
        .mut_args(|arg| match arg.get_action() {
            ArgAction::SetTrue => arg
                .action(ArgAction::Set)
                .value_parser(BoolishValueParser::new())
                .value_name("BOOL")
                .num_args(0..=1)
                .require_equals(true)
                .default_value("false")
                .default_missing_value("true")
                .hide_default_value(true)
                .hide_possible_values(true),
            _ => arg,
        })
}

/// Respells `-flag` as `--flag`, and klog's `--log-dir` as `--log_dir`.
pub fn go_arguments<'a>(command: &'a Command, arguments: impl IntoIterator<Item = OsString>) -> Vec<OsString> {
    let respell = |argument: &str| {
        let flag = argument.strip_prefix('-')?.trim_start_matches('-');
        let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
        let spellings = |arg: &'a Arg| arg.get_long().into_iter().chain(arg.get_all_aliases().unwrap_or_default());
        let mut known = command.get_arguments().flat_map(spellings);
        let long = known.find(|long| *long == name || long.replace('_', "-") == name)?;
        Some(OsString::from(format!("--{long}{value}")))
    };
    arguments.into_iter().map(|argument| argument.to_str().and_then(respell).unwrap_or(argument)).collect()
}

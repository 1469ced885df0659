//! Checks every size, offset and constant against the installed C headers.
//!
//! The declaring macros list what they declare, so nothing can be left out. Set `CPATH` to check
//! against another release's headers.

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use crate::calls::POSITIONS;
use crate::constants::{CONSTANTS, ERROR_CODES, FI_OPT_SHARED_MEMORY_PERMITTED};
use crate::types::LAYOUTS;

/// How a declaration's size relates to the header's.
pub(crate) enum Fit {
    Exact,
    Prefix,
    Padded,
}

pub(crate) struct Layout {
    pub(crate) name: &'static str,
    pub(crate) fit: Fit,
    pub(crate) size: usize,
    pub(crate) align: usize,
    /// Name, offset and size.
    pub(crate) fields: &'static [(&'static str, usize, usize)],
}

/// Has the C compiler evaluate each claim, and returns its complaints if any is false.
fn check(claims: impl IntoIterator<Item = String>) -> Result<(), String> {
    let headers =
        ["fabric", "fi_cm", "fi_domain", "fi_endpoint", "fi_errno", "fi_rma", "fi_tagged"];
    let includes = headers.map(|header| format!("#include <rdma/{header}.h>\n"));
    let assertions =
        claims.into_iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n"));
    let since_1_21 = format!(
        "#if FI_MAJOR_VERSION > 1 || FI_MINOR_VERSION >= 21
         _Static_assert(FI_OPT_SHARED_MEMORY_PERMITTED == {FI_OPT_SHARED_MEMORY_PERMITTED}, \"\");
         #endif\n"
    );
    let source: String = includes.into_iter().chain([since_1_21]).chain(assertions).collect();

    let mut compiler = Command::new("cc")
        .args(["-std=gnu11", "-w", "-fsyntax-only", "-xc", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("this test needs a C compiler and libfabric's headers (Debian: libfabric-dev)");
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    if output.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into())
    }
}

fn layout_claims(layout: &Layout) -> Vec<String> {
    let Layout { name, size, align, .. } = layout;
    let relation = match layout.fit {
        Fit::Exact => "==",
        Fit::Prefix => ">=",
        Fit::Padded => "<=",
    };
    let mut claims = vec![
        format!("sizeof(struct {name}) {relation} {size}"),
        format!("_Alignof(struct {name}) == {align}"),
    ];
    for (field, offset, size) in layout.fields {
        let field = field.trim_start_matches("r#");
        claims.push(format!("offsetof(struct {name}, {field}) == {offset}"));
        claims.push(format!("sizeof(((struct {name} *)0)->{field}) == {size}"));
    }
    claims
}

#[test]
fn every_size_and_offset_matches_the_headers() {
    check(LAYOUTS.iter().flat_map(layout_claims)).unwrap_or_else(|errors| panic!("{errors}"));
}

#[test]
fn the_nic_follows_the_other_fields_of_an_info() {
    let at = offset_of!(crate::fi_info_with_nic, nic);
    check([format!("offsetof(struct fi_info, nic) == {at}")]).unwrap();
}

#[test]
fn dmabuf_matches_the_headers_that_have_it() {
    use crate::{FI_MR_DMABUF, fi_mr_dmabuf as Ours};
    let fields = [
        ("fd", offset_of!(Ours, fd)),
        ("offset", offset_of!(Ours, offset)),
        ("len", offset_of!(Ours, len)),
        ("base_addr", offset_of!(Ours, base_addr)),
    ];
    let claims =
        fields.map(|(field, at)| format!("offsetof(struct fi_mr_dmabuf, {field}) == {at}"));
    let claims = claims.into_iter().chain([
        format!("sizeof(struct fi_mr_dmabuf) == {}", size_of::<Ours>()),
        format!("FI_MR_DMABUF == {FI_MR_DMABUF}ULL"),
        "offsetof(struct fi_mr_attr, dmabuf) == offsetof(struct fi_mr_attr, mr_iov)".to_owned(),
    ]);
    let has_it = check(["FI_MAJOR_VERSION > 1 || FI_MINOR_VERSION >= 20".to_owned()]).is_ok();
    let outcome = check(claims);
    assert_eq!(outcome.is_ok(), has_it, "{outcome:?}");
}

#[test]
fn every_constant_matches_the_headers() {
    let codes = ERROR_CODES.iter().map(|&(name, code)| (name, code as u64));
    let constants = CONSTANTS.iter().copied().chain(codes);
    check(constants.map(|(name, value)| format!("{name} == {value}ULL")))
        .unwrap_or_else(|errors| panic!("{errors}"));
}

#[test]
fn every_entry_that_is_found_by_position_is_there() {
    let claims = POSITIONS.iter().map(|(table, entry, position)| {
        format!("offsetof(struct {table}, {entry}) == {position} * sizeof(void *)")
    });
    check(claims).unwrap_or_else(|errors| panic!("{errors}"));
}

#[test]
fn the_iov_limits_follow_the_declared_transmit_attributes() {
    let end = size_of::<crate::fi_tx_attr>();
    check([
        format!("offsetof(struct fi_tx_attr, iov_limit) == {end}"),
        format!("offsetof(struct fi_tx_attr, rma_iov_limit) == {end} + sizeof(size_t)"),
    ])
    .unwrap_or_else(|errors| panic!("{errors}"));
}

#[test]
fn a_wrong_offset_is_caught() {
    let wrong =
        Layout { fields: &[("context", 0, size_of::<usize>())], fit: Fit::Exact, ..LAYOUTS[0] };
    let errors = check(layout_claims(&wrong)).unwrap_err();
    assert!(errors.contains("offsetof(struct fid, context) == 0"), "{errors}");
}

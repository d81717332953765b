use mqsilo_cluster::{Answer, Health};
use serde_json::json;

use crate::output::table::{Align, Table};
use crate::output::{Output, json_name, report};
use crate::status::Status;

pub fn print(health: &Health, out: &mut Output) -> anyhow::Result<Status> {
    let answers = &health.answers;
    if out.wants_json() {
        for Answer { node, address, status, .. } in answers {
            let error = status.as_ref().err().map(ToString::to_string);
            out.json_line(&json!({"node": node, "address": address, "status": status.as_ref().ok(), "error": error}))?;
        }
    } else {
        print_table(answers, out)?;
        health.problems().into_iter().for_each(report::warning);
    }
    Ok(if health.is_healthy() { Status::Done } else { Status::DamageFound })
}

fn print_table(answers: &[Answer], out: &mut Output) -> anyhow::Result<()> {
    let (left, right) = (Align::Left, Align::Right);
    let mut table = Table::new([
        ("NODE", right),
        ("ADDRESS", left),
        ("ROLE", left),
        ("TERM", right),
        ("APPLIED", right),
        ("LOG END", right),
    ]);
    for Answer { node, address, status, .. } in answers {
        let status = status.as_ref().ok();
        let role = status.map_or("unreachable".to_owned(), |it| json_name(&it.role));
        let numbers = status.map_or([None; 3], |it| [Some(it.term), it.applied_index, it.log_end]);
        let [term, applied, end] = numbers.map(|number| number.map_or("-".to_owned(), |it| it.to_string()));
        table.row([node, address, &role, &term, &applied, &end]);
    }
    table.print(out);
    out.flush()?;
    for status in answers.iter().filter_map(|answer| answer.status.as_ref().ok()) {
        let lost = status.lost.iter().map(|cause| format!("it has had to heal: {cause}"));
        lost.chain(status.warnings.clone()).for_each(|note| report::note(format_args!("node {}: {note}", status.node)));
    }
    Ok(())
}

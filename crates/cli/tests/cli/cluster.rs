//! `cluster`. Most of it runs only with `--features cluster`.

use crate::scratch::Scratch;

#[cfg(not(feature = "cluster"))]
#[test]
fn a_build_without_it_says_how_to_get_it() {
    for args in ["cluster", "cluster --help", "cluster init c a:1 --no-tls"] {
        Scratch::new().run(args).exits(2).says("--features cluster");
    }
}

#[cfg(feature = "cluster")]
#[test]
fn a_store_founds_a_cluster_gains_a_node_and_is_read_from_that() {
    use std::net::TcpListener;

    use crate::process::keys_of;

    let scratch = Scratch::with_messages(5);
    let free = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [first, second, third] = free.map(|listener| listener.local_addr().unwrap());
    let made = scratch.run(&format!("cluster init c {first} {second} --first-store s --json")).exits(0).json();
    assert_eq!((made.len(), keys_of(&made[1])), (2, "address dir node".to_owned()));
    scratch.run("cluster status c").exits(1).says("node 2 at 127.0.0.1");
    scratch.run("cluster run c").exits(2).says("node.json");
    for stray in ["c", "c/node-2"] {
        scratch.feed(&format!("append {stray} --lines -t t"), "5\n").exits(2);
    }
    assert!(["c", "c/node-2", "c/node-2/data"].iter().all(|dir| !scratch.path(dir).join("commitlog").exists()));

    let start = |node| scratch.start(&format!("cluster run c/node-{node} --keep-for 100000d --json"));
    let wait_until_it_votes = |node: &crate::process::Running| loop {
        let status = node.next_json();
        if status["role"] != "waiting" && !status["leader"].is_null() {
            break status;
        }
    };
    let mut nodes = vec![start(1), start(2)];
    let status = wait_until_it_votes(&nodes[1]);
    assert_eq!(keys_of(&status), "applied_index leader log_end lost members node problems role settings term warnings");
    assert_eq!(scratch.run(&format!("cluster add c {third} --json")).exits(0).json()[0]["dir"], "c/node-3");
    nodes.push(start(3));
    wait_until_it_votes(&nodes[2]);
    assert_eq!(
        keys_of(&scratch.run("cluster status c/node-1 --json --timeout 60s").exits(0).json()[2]),
        "address error node status"
    );
    assert_eq!(scratch.numbers("read c/node-3 -t t"), [0, 1, 2, 3, 4]);
    scratch.feed("append c/node-3 --lines -t t", "5\n").exits(2).says("cluster detach");
    scratch.run("cluster hand-over c 2 --timeout 60s").exits(0);
    scratch.run("cluster settings c --dedup-window 1h --timeout 60s").exits(0);
    let settings = scratch.run("cluster settings c/node-2 --json").exits(0).json();
    assert_eq!(settings[0]["dedup_window_millis"], 3_600_000);
    assert_eq!(scratch.run("prune c/node-2 --keep-for 1000d --json").exits(0).json()[0]["log_start"], 0);
    scratch.run("verify c/node-3/data").exits(0);
    scratch.run("backup c/node-3/data backups").exits(0);
    scratch.run("cluster detach c/node-3").exits(2).says("stop that first");
    scratch.run("cluster remove c 3").exits(0);
    scratch.run("cluster remove c 3").exits(2).says("no member");
    for node in nodes {
        node.signal(rustix::process::Signal::TERM);
        node.end_input().exits(0);
    }

    scratch.feed("append c/node-3/data --lines -t t", "5\n").exits(2).says("cluster detach");
    assert_eq!(scratch.run("cluster detach c/node-3 --json").exits(0).json()[0]["was_member"], true);
    scratch.run("restore backups restored").exits(0);
    for store in ["c/node-3/data", "restored"] {
        scratch.feed(&format!("append {store} --lines -t t"), "5\n").exits(0);
        assert_eq!(scratch.numbers(&format!("read {store} -t t")), [0, 1, 2, 3, 4, 5]);
    }
}

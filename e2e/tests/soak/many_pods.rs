//! `hookway sidecars` on a cluster with 10,000 pods.

use std::io::Read;
use std::process::Stdio;
use std::thread;

use hookway_e2e::{ApiServerOptions, Hookway, objects, test};
use serde_json::{Value, json};

#[test]
#[ignore = "run by `make soak`"]
fn ten_times_the_pods_take_little_more_memory() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let create = |first: usize| {
            let pods: String = (first..first + 1000).map(pod).collect();
            api.kubectl.run_on("create --validate=false -o name", &pods).unwrap();
        };
        let list = || {
            let flags = format!("sidecars -o json --kubeconfig {}", api.kubectl.kubeconfig);
            let mut child = Hookway::command(&api.host, &flags).stdout(Stdio::piped()).spawn().unwrap();
            // The report is larger than a pipe holds, so the process is still there after its first byte.
            let mut report = vec![0];
            child.stdout.as_mut().unwrap().read_exact(&mut report).unwrap();
            let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
            let peak_kib = status.split_whitespace().skip_while(|word| *word != "VmHWM:").nth(1).unwrap();
            report.extend(child.wait_with_output().unwrap().stdout);
            let report: Value = serde_json::from_slice(&report).unwrap();
            let count = |workload: &Value| workload["sidecars"][0]["count"].as_u64().unwrap();
            (report["workloads"].as_array().unwrap().iter().map(count).sum::<u64>(), peak_kib.parse::<u64>().unwrap())
        };
        create(0);
        let (few, few_kib) = list();
        thread::scope(|scope| (1..10).for_each(|thousand| drop(scope.spawn(move || create(thousand * 1000)))));
        let (many, many_kib) = list();
        println!("{few} pods took {few_kib} KiB at the peak, and {many} pods {many_kib} KiB");
        assert_eq!((few, many), (1000, 10_000));
        // Holding all the pods at once would take over 30 MiB.
        assert!(many_kib < few_kib + (10 << 10));
    });
}

/// A pod of about 3 KiB, which belongs to one of 500 StatefulSets and lacks its sidecar.
fn pod(number: usize) -> String {
    let name = format!("set-{}", number % 500);
    let owner = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": name, "uid": name, "controller": true});
    let annotations = json!({"hookway.dev/inject": "log", "note": "x".repeat(1000)});
    let metadata = json!({"name": format!("pod-{number}"), "namespace": "demo", "annotations": annotations, "ownerReferences": [owner]});
    let spec = json!({"containers": [{"name": "app", "image": "app"}]});
    objects::document(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}))
}

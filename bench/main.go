// Command bench measures leaselock beside its peers on a real control plane. Each target is a count, or a
// ratio within the run. It fails if any lock lets two holders in; a missed target is printed as MISSED.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"regexp"
	"runtime"
	"runtime/pprof"
	"syscall"

	"github.com/go-logr/logr"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"
)

var works = []struct {
	name, title string
	run         func(context.Context, *rig) error
}{
	// Memory comes first, before other work leaves anything behind that is freed during a measurement.
	{"keys", "100,000 keys used and released, on a stub store", manyKeys},
	{"held", "1,000 locks held by one Client for a minute", manyHeld},
	{"nested", "200,000 re-entries of one hold, on a stub store", manyReentries},
	{"waitlist", "10,000 requests on a Waitlist for 100 keys", waitlist},
	{"allocate", "200 allocations from one pool, by replicas x workers", allocate},
	{"batches", "4 Clients of 8 goroutines in a loop, batched", besideEtcd},
	{"uncontended", "Uncontended acquire and release", uncontended},
	{"burst", "16 arrive at once", burst},
	{"loop", "16 in a loop, pausing 10 ms", loop},
	{"far", "16 in a loop, with 10 ms of delay each way", farLoop},
	{"crowd", "25 and 250 arrive at once", crowds(25, 250)},
	{"thousand", "1,000 arrive at once", crowds(1000)},
	{"goroutines", "100 goroutines on one Client", goroutines},
	{"reentry", "Re-entry", reentry},
	{"shares", "Uncontended permits and reads", shares},
	{"readers", "Many readers enter at once", readers},
	{"data", "A renewal among 64 Claims with data", withData},
	{"permits", "16 in a loop on 4 permits, holding for 200 ms", permits},
	{"sixtyfour", "64 shares held for a minute", manyShares},
}

func main() {
	only := flag.String("run", "", "run only the work whose name matches this `regexp`")
	noPeers := flag.Bool("no-peers", false, "leave out leaderelection and etcd")
	profile := flag.String("profile", "",
		"write 10 s CPU profiles of this process and the API server to `prefix`-*.pprof")
	flag.Parse()
	ctrllog.SetLogger(logr.Discard())
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, *only, *profile, !*noPeers)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, only, profile string, peers bool) (err error) {
	chosen, err := regexp.Compile(only)
	if err != nil {
		return err
	}
	r, err := startRig(ctx, peers)
	if err != nil {
		return err
	}
	defer r.plane.Stop()
	fmt.Printf("%s, %d cores, kube-apiserver %s\n", runtime.Version(), runtime.NumCPU(), r.version)

	if profile != "" {
		profiled := make(chan error)
		go func() { profiled <- writeProfiles(ctx, r, profile) }()
		defer func() { err = errors.Join(err, <-profiled) }()
	}
	for _, work := range works {
		if !chosen.MatchString(work.name) {
			continue
		}
		fmt.Printf("\n%s (%s)\n", work.title, work.name)
		if err := work.run(ctx, r); err != nil {
			return fmt.Errorf("%s: %w", work.name, err)
		}
	}
	return nil
}

func writeProfiles(ctx context.Context, r *rig, prefix string) error {
	own, err := os.Create(prefix + "-client.pprof")
	if err != nil {
		return err
	}
	defer own.Close()
	if err := pprof.StartCPUProfile(own); err != nil {
		return err
	}
	defer pprof.StopCPUProfile()
	server, err := r.plane.Clientset().CoreV1().RESTClient().Get().AbsPath("/debug/pprof/profile").Param("seconds",
		"10").DoRaw(ctx)
	if err != nil {
		return err
	}
	return os.WriteFile(prefix+"-server.pprof", server, 0o600)
}

func row(name, figures string) { fmt.Printf("  %-28s %s\n", name, figures) }

func atMost(what string, got, limit float64)  { verdict(what, got, "at most", limit, got <= limit) }
func atLeast(what string, got, limit float64) { verdict(what, got, "at least", limit, got >= limit) }

func verdict(what string, got float64, side string, limit float64, met bool) {
	word := "met"
	if !met {
		word = "MISSED"
	}
	fmt.Printf("  %-6s %s: %.2f (%s %g)\n", word, what, got, side, limit)
}

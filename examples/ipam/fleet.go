package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
)

const victim = "node-1"

var workers = []string{victim, "node-2", "node-3", "node-4"}

// fleet is the worker processes, and the trace of what they do.
type fleet struct {
	noLock bool
	start  time.Time

	mu        sync.Mutex // guards all below
	inputs    map[string]io.WriteCloser
	killed    time.Time // of the victim, until someone takes over
	lastToken int64     // of the victim
}

// runFleet returns when every worker has ended. If one fails, or ctx ends, it kills the rest.
func runFleet(ctx context.Context, f flags) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	fl := &fleet{noLock: f.noLock, start: time.Now(), inputs: map[string]io.WriteCloser{}}
	group, ctx := errgroup.WithContext(ctx)
	fl.mu.Lock()
	for _, name := range workers {
		cmd := exec.CommandContext(ctx, self, "-worker", name, "-namespace", f.namespace,
			"-kubeconfig", f.kubeconfig, fmt.Sprint("-no-lock=", f.noLock))
		output, err := fl.launch(name, cmd)
		group.Go(func() error {
			if err != nil {
				return err
			}
			return fl.follow(name, cmd, output)
		})
	}
	fl.mu.Unlock()
	return group.Wait()
}

// launch starts a worker on its first round.
func (fl *fleet) launch(name string, cmd *exec.Cmd) (io.Reader, error) {
	cmd.Stderr = os.Stderr
	input, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	output, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	fl.inputs[name] = input
	fmt.Fprintln(input)
	return output, cmd.Start()
}

func (fl *fleet) follow(name string, cmd *exec.Cmd, output io.Reader) error {
	reports := json.NewDecoder(output)
	for r := (report{}); reports.Decode(&r) == nil; {
		if r.Stuck {
			return fl.kill(cmd, r)
		}
		fl.allocated(r)
	}
	if err := cmd.Wait(); err != nil {
		return fmt.Errorf("worker %s: %w", name, err)
	}
	return nil
}

// kill ends the victim, and starts the others on their last round.
func (fl *fleet) kill(cmd *exec.Cmd, r report) error {
	fl.mu.Lock()
	defer fl.mu.Unlock()
	if err := cmd.Process.Kill(); err != nil {
		return err
	}
	_ = cmd.Wait() // It reports the signal.
	if fl.noLock {
		fl.trace(r.Worker, "is killed with SIGKILL")
	} else {
		fl.trace(r.Worker, fmt.Sprintf("is killed with SIGKILL while it holds the lock (token %d)", r.Token))
		fl.killed, fl.lastToken = time.Now(), r.Token
	}
	for _, input := range fl.inputs {
		fmt.Fprintln(input)
		_ = input.Close()
	}
	return nil
}

func (fl *fleet) allocated(r report) {
	fl.mu.Lock()
	defer fl.mu.Unlock()
	if since := time.Since(fl.killed); !fl.killed.IsZero() && r.Token > fl.lastToken {
		fl.trace(r.Worker, fmt.Sprintf("takes over %.1f s later; the TTL is %v", since.Seconds(), lockTTL))
		fl.killed = time.Time{}
	}
	line := fmt.Sprintf("gives %-10s to %s", r.Address, r.Pod)
	if !fl.noLock {
		line += fmt.Sprintf(" (token %d)", r.Token)
	}
	fl.trace(r.Worker, line)
}

func (fl *fleet) trace(worker, event string) {
	fmt.Printf("%5.2fs  %s %s\n", time.Since(fl.start).Seconds(), worker, event)
}

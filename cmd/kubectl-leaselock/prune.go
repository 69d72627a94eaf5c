package main

import (
	"fmt"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/leaselock/leaselock"
)

func (in *invocation) prune() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "prune --idle DURATION [-l SELECTOR] [--dry-run]",
		Short: "Delete the Leases that have been free or expired for that long", Args: noArguments,
	}
	idle := cmd.Flags().Duration("idle", 0, "how long a Lease must have been free or expired, such as 24h")
	dryRun := cmd.Flags().String("dry-run", "none", `show what would be deleted: "client", "server" or "none"`)
	cmd.Flags().Lookup("dry-run").NoOptDefVal = "client"
	selectorText := bindSelector(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		selector, err := selectorText.parse()
		switch {
		case err != nil:
			return err
		case !cmd.Flags().Changed("idle"):
			return usageError("say how long a Lease must have been idle, such as --idle 24h")
		case !slices.Contains([]string{"none", "client", "server"}, *dryRun):
			return usageError(`--dry-run is %q: use "client", "server" or "none"`, *dryRun)
		}
		if err := in.connect(cmd.Context()); err != nil {
			return err
		}
		deletes := &deletes{dryRun: *dryRun}
		cfg := withRequestTimeout(in.config)
		cfg.Wrap(deletes.through)
		locks, err := leaselock.NewForConfig(cfg, in.options()...)
		if err != nil {
			return err
		}
		n, err := locks.Prune(cmd.Context(), in.namespace, selector, *idle)
		switch {
		case err != nil && n > 0 && *dryRun == "none":
			return fmt.Errorf("pruned %d, and then: %w", n, err)
		case err != nil:
			return err
		}
		return in.printPruned(pruned{Pruned: n, Names: deletes.names, DryRun: *dryRun != "none"})
	}
	return cmd
}

func (in *invocation) printPruned(p pruned) error {
	switch {
	case in.output.structured():
		return printStructured(in.output, p)
	case in.output == asName:
		var leases []lease
		for _, name := range p.Names {
			leases = append(leases, lease{Name: name})
		}
		return printNames(leases...)
	case p.DryRun:
		return printLine("would prune %d in %s (dry run): %s", p.Pruned, in.namespace, strings.Join(p.Names, " "))
	}
	return printLine("pruned %d in %s", p.Pruned, in.namespace)
}

// deletes stands between Prune and the server. It notes which Leases are deleted, and can make that a dry run, so
// that a dry run decides exactly as a real one would.
type deletes struct {
	dryRun string
	next   http.RoundTripper

	mu    sync.Mutex
	names []string
}

func (d *deletes) through(next http.RoundTripper) http.RoundTripper {
	d.next = next
	return d
}

func (d *deletes) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.Method != http.MethodDelete {
		return d.next.RoundTrip(req)
	}
	resp, err := d.send(req)
	if err == nil && resp.StatusCode < http.StatusMultipleChoices {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.names = append(d.names, path.Base(req.URL.Path))
	}
	return resp, err
}

func (d *deletes) send(req *http.Request) (*http.Response, error) {
	switch d.dryRun {
	case "client":
		return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody, Request: req}, nil
	case "server":
		// The server reads a delete's options from its query only if it has no body.
		req = req.Clone(req.Context())
		req.Body, req.GetBody, req.ContentLength = nil, nil, 0
		req.URL.RawQuery = "dryRun=" + metav1.DryRunAll
	}
	return d.next.RoundTrip(req)
}

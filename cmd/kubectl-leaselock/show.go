package main

import (
	"context"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	coordinationv1client "k8s.io/client-go/kubernetes/typed/coordination/v1"

	"github.com/leaselock/leaselock"
)

// selectorFlag declares -l, and returns the function that parses it.
func selectorFlag(flags *pflag.FlagSet) func() (labels.Selector, error) {
	text := flags.StringP("selector", "l", "", "only Leases with these labels, such as `key=value`")
	return func() (labels.Selector, error) {
		selector, err := labels.Parse(*text)
		if err != nil {
			return nil, usageError("bad selector: %w", err)
		}
		return selector, nil
	}
}

func list(flags *pflag.FlagSet) func(context.Context, *invocation) error {
	everywhere, parseSelector := flags.BoolP("all-namespaces", "A", false, "list in every namespace"), selectorFlag(flags)
	return func(ctx context.Context, in *invocation) error {
		selector, err := parseSelector()
		if err == nil {
			err = in.noArguments()
		}
		if err == nil {
			err = in.connect()
		}
		namespaces := []string{in.namespace}
		if err == nil && *everywhere {
			namespaces, err = in.namespacesInUse(ctx)
		}
		if err != nil {
			return err
		}
		found := []lease{}
		for _, namespace := range namespaces {
			for s, err := range in.locks.List(ctx, namespace, selector) {
				if err != nil {
					return err
				}
				found = append(found, leaseOf(s))
			}
		}
		if in.output != "" {
			return printJSON(leaseList{found})
		}
		if len(found) == 0 {
			say("no Leases found")
			return nil
		}
		return printList(found, *everywhere)
	}
}

// namespacesInUse finds them through the Leases themselves, and so needs no right to list namespaces.
func (in *invocation) namespacesInUse(ctx context.Context) ([]string, error) {
	leases, err := coordinationv1client.NewForConfig(in.config)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	all, err := leases.Leases(metav1.NamespaceAll).List(ctx, metav1.ListOptions{LabelSelector: "app.kubernetes.io/managed-by=leaselock"})
	if err != nil {
		return nil, err
	}
	namespaces := map[string]bool{}
	for _, item := range all.Items {
		namespaces[item.Namespace] = true
	}
	return slices.Sorted(maps.Keys(namespaces)), nil
}

func printList(leases []lease, withNamespace bool) error {
	rows := [][]string{{"NAMESPACE", "NAME", "HOLDER", "SLOT", "AGE", "EXPIRES", "WAITERS", "REASON"}}
	for _, l := range leases {
		waiters := strconv.Itoa(len(l.Waiters))
		if len(l.Holds) == 0 {
			rows = append(rows, []string{l.Namespace, l.Name, "<none>", "", "", "", waiters, ""})
		}
		for _, h := range l.Holds {
			rows = append(rows, []string{l.Namespace, l.Name, h.Holder, h.slot(), since(h.Acquired), h.expiry(), waiters, h.Reason})
		}
	}
	if !withNamespace {
		for i := range rows {
			rows[i] = rows[i][1:]
		}
	}
	return printTable(os.Stdout, rows)
}

func describe(*pflag.FlagSet) func(context.Context, *invocation) error {
	return func(ctx context.Context, in *invocation) error {
		seen, err := in.inspect(ctx)
		if err != nil {
			return err
		}
		l := leaseOf(seen)
		if in.output != "" {
			return printJSON(l)
		}
		state := "free"
		if len(seen.Shares) > 0 {
			state = fmt.Sprintf("shared by %d, of at most %d", len(seen.Shares), seen.Limit)
		} else if seen.Holder != "" {
			state = "held exclusively"
		}
		rows := [][]string{{"Name:", l.Name}, {"Namespace:", l.Namespace}, {"Labels:", labels.FormatLabels(l.Labels)}, {"State:", state}}
		if name := registeredName(seen); name != "" {
			rows[len(rows)-1][1] = fmt.Sprintf("the registered name %q", name)
		}
		for _, h := range l.Holds {
			rows = append(rows, h.rows()...)
		}
		for i, waiter := range l.Waiters {
			rows = append(rows, []string{fmt.Sprintf("Waiter %d:", i+1), waiter})
		}
		return printTable(os.Stdout, rows)
	}
}

// registeredName returns the name that a Registry keeps in the Lease, if it is one of those.
func registeredName(s leaselock.Status) string {
	for key := range s.Annotations {
		if prefix, ok := strings.CutSuffix(key, "/entity-type"); ok && strings.HasPrefix(s.Key.Name, "n-") {
			return s.Annotations[prefix+"/name"]
		}
	}
	return ""
}

package main

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/pager"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/record"
)

// A selectorFlag is the value of -l.
type selectorFlag string

func bindSelector(cmd *cobra.Command) *selectorFlag {
	return (*selectorFlag)(cmd.Flags().StringP("selector", "l", "",
		"only Leases with these labels, such as `key=value`"))
}

func (f *selectorFlag) parse() (labels.Selector, error) {
	selector, err := labels.Parse(string(*f))
	if err != nil {
		return nil, usageError("bad selector: %w", err)
	}
	return selector, nil
}

func (in *invocation) list() *cobra.Command {
	cmd := &cobra.Command{
		Use: "list [-A] [-l SELECTOR] [--holder HOLDER]", Short: "List the Leases that leaselock has created",
		Args: noArguments,
	}
	everywhere := cmd.Flags().BoolP("all-namespaces", "A", false, "list in every namespace")
	holder := cmd.Flags().String("holder", "", "show only this holder's holds")
	selectorText := bindSelector(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		selector, err := selectorText.parse()
		if err != nil {
			return err
		}
		if err := in.connect(cmd.Context()); err != nil {
			return err
		}
		found, err := in.find(cmd.Context(), selector, *everywhere)
		if err != nil {
			return err
		}
		if cmd.Flags().Changed("holder") {
			found = heldBy(*holder, found)
		}
		switch {
		case in.output.structured():
			return printStructured(in.output, leaseList{found})
		case in.output == asName:
			return printNames(found...)
		case len(found) == 0:
			say("no Leases found")
			return nil
		}
		return printList(found, *everywhere)
	}
	return cmd
}

func (in *invocation) find(ctx context.Context, selector labels.Selector, everywhere bool) (_ []lease, err error) {
	namespaces := []string{in.namespace}
	if everywhere {
		if namespaces, err = in.namespacesInUse(ctx, selector); err != nil {
			return nil, err
		}
	}
	found := []lease{}
	for _, namespace := range namespaces {
		for s, err := range in.locks.List(ctx, namespace, selector) {
			if err != nil {
				return nil, err
			}
			found = append(found, leaseOf(s))
		}
	}
	return found, nil
}

func heldBy(holder string, leases []lease) []lease {
	for i := range leases {
		leases[i].Holds = slices.DeleteFunc(leases[i].Holds, func(h hold) bool { return h.Holder != holder })
	}
	return slices.DeleteFunc(leases, func(l lease) bool { return len(l.Holds) == 0 })
}

// namespacesInUse finds them through the Leases themselves, and so needs no right to list namespaces.
func (in *invocation) namespacesInUse(ctx context.Context, selector labels.Selector) ([]string, error) {
	asked, _ := selector.Requirements()
	opts := metav1.ListOptions{
		LabelSelector: labels.SelectorFromValidatedSet(record.ManagedBy()).Add(asked...).String(),
	}
	pages := pager.New(func(ctx context.Context, opts metav1.ListOptions) (runtime.Object, error) {
		return in.clientset.CoordinationV1().Leases(metav1.NamespaceAll).List(ctx, opts)
	})
	namespaces := sets.New[string]()
	err := pages.EachListItem(ctx, opts, func(item runtime.Object) error {
		namespaces.Insert(item.(metav1.Object).GetNamespace())
		return nil
	})
	return sets.List(namespaces), err
}

func printList(leases []lease, withNamespace bool) error {
	rows := [][]string{{"NAMESPACE", "NAME", "HOLDER", "SLOT", "AGE", "EXPIRES", "WAITERS", "REASON"}}
	for _, l := range leases {
		waiters := strconv.Itoa(len(l.Waiters))
		if len(l.Holds) == 0 {
			rows = append(rows, []string{l.Namespace, l.Name, "<none>", "", "", "", waiters, ""})
		}
		for _, h := range l.Holds {
			rows = append(rows, []string{
				l.Namespace, l.Name, h.Holder, h.slot(), since(h.Acquired), h.expiry(), waiters, h.Reason,
			})
		}
	}
	if !withNamespace {
		for i := range rows {
			rows[i] = rows[i][1:]
		}
	}
	return printTable(os.Stdout, rows)
}

func (in *invocation) describe() *cobra.Command {
	return &cobra.Command{
		Use: "describe NAME", Short: "Show a Lease's holders, and who waits for it",
		Args: oneLease, ValidArgsFunction: in.completeLease,
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := in.connect(cmd.Context()); err != nil {
				return err
			}
			seen, err := in.inspect(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			if in.output != "" {
				return in.report(leaseOf(seen), "")
			}
			return printDescription(seen)
		},
	}
}

func printDescription(seen leaselock.Status) error {
	l := leaseOf(seen)
	state := "free"
	if len(seen.Shares) > 0 {
		state = fmt.Sprintf("shared by %d, of at most %d", len(seen.Shares), seen.Limit)
	} else if seen.Holder != "" {
		state = "held exclusively"
	}
	rows := [][]string{
		{"Name:", l.Name}, {"Namespace:", l.Namespace}, {"Labels:", labels.FormatLabels(l.Labels)}, {"State:", state},
	}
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

// registeredName returns the name that a Registry keeps in the Lease, if it is one of those.
func registeredName(s leaselock.Status) string {
	for key := range s.Annotations {
		if prefix, ok := strings.CutSuffix(key, "/entity-type"); ok && strings.HasPrefix(s.Key.Name, "n-") {
			return s.Annotations[prefix+"/name"]
		}
	}
	return ""
}

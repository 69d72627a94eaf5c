package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	eventsv1 "k8s.io/api/events/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/leaselock/leaselock"
)

const risk = `The holder is not stopped. The next waiter enters at once, and the holder may go on working until its next
renewal, or for good if it is stuck. Only a resource that checks fencing tokens is safe from that. If the holder is a
running process, stopping it is safer. A claim's holder is told only when it next tries to extend the claim.`

func (in *invocation) release() *cobra.Command {
	cmd := &cobra.Command{
		Use: "release NAME [--holder HOLDER] [--slot N] [--yes]", Short: "End a hold by force",
		Args: oneLease, ValidArgsFunction: in.completeLease,
	}
	flags := cmd.Flags()
	holder := flags.String("holder", "", "end only this holder's hold; needed where there are several shares")
	slot := flags.Int("slot", 0, "end only the share in this slot, where one holder has several")
	yes := flags.BoolP("yes", "y", false, "do not ask")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if err := in.connect(cmd.Context(), leaselock.WithEvents(recorder{in})); err != nil {
			return err
		}
		seen, err := in.inspect(cmd.Context(), args[0])
		if err != nil {
			return err
		}
		ended := leaseOf(seen)
		if seen.Holder == "" || seen.Holder == "none" && registeredName(seen) != "" {
			ended.Holds = []hold{}
			return in.report(ended, "is not held")
		}
		chosen := slices.DeleteFunc(slices.Clone(holdsOf(seen)), func(s leaselock.Status) bool {
			otherHolder := flags.Changed("holder") && s.Holder != *holder
			otherSlot := flags.Changed("slot") && (s.Limit == 0 || s.Slot != *slot)
			return otherHolder || otherSlot
		})
		switch {
		case len(chosen) == 0:
			return fmt.Errorf("%v has no such hold: see describe %s", seen.Key, seen.Key.Name)
		case len(chosen) > 1:
			return fmt.Errorf("%v has %d such shares: choose one with --holder or --slot", seen.Key, len(chosen))
		}

		ended.Holds = []hold{holdOf(chosen[0])}
		rows := append([][]string{{"Lease:", seen.Key.String()}}, ended.Holds[0].rows()...)
		if err := printTable(os.Stderr, rows); err != nil {
			return err
		}
		fmt.Fprintf(os.Stderr, "\n%s\n", risk)
		if !*yes && !confirmed() {
			return errors.New("nothing was released: answer y, or pass --yes")
		}
		if err := in.locks.ForceRelease(cmd.Context(), chosen[0]); err != nil {
			return err
		}
		return in.report(ended, fmt.Sprintf("no longer has that hold of %q", chosen[0].Holder))
	}
	return cmd
}

// recorder records an Event before it returns, since the process is about to exit. It does without where the
// user may not create Events.
type recorder struct{ *invocation }

// Eventf implements events.EventRecorder, whose signature it must have.
func (r recorder) Eventf(regarding, _ runtime.Object, eventType, reason, action, note string, args ...any) {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	lease := regarding.(*corev1.ObjectReference)
	_, _ = r.clientset.EventsV1().Events(lease.Namespace).Create(ctx, &eventsv1.Event{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "leaselock-"}, EventTime: metav1.NowMicro(),
		ReportingController: "leaselock/kubectl", ReportingInstance: "kubectl-leaselock",
		Regarding: *lease, Type: eventType, Reason: reason, Action: action, Note: fmt.Sprintf(note, args...),
	}, metav1.CreateOptions{})
}

func confirmed() bool {
	fmt.Fprint(os.Stderr, "End this hold? [y/N] ")
	answer, err := bufio.NewReader(os.Stdin).ReadString('\n')
	if err != nil {
		fmt.Fprintln(os.Stderr)
	}
	return slices.Contains([]string{"y", "yes"}, strings.ToLower(strings.TrimSpace(answer)))
}

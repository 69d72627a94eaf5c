// Command reboot runs an operator that reboots at most one node in each zone, and three in the cluster. It starts
// two replicas, and kills one. The parts to copy are reconciler.go, reconciler_test.go and manager.go.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/client"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/leaselock/leaselock/internal/testing/demo"
)

// asReplica has the path of a kubeconfig, in a process that is one of the operator's replicas.
const asReplica = "REBOOT_REPLICA_KUBECONFIG"

func main() {
	kubeconfig := os.Getenv(asReplica)
	if kubeconfig == "" {
		demo.Main(story)
		return
	}
	ctrllog.SetLogger(logr.Discard())
	cfg, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	if err == nil {
		cfg.QPS = -1
		err = runManager(context.Background(), cfg)
	}
	fmt.Fprintln(os.Stderr, err)
	os.Exit(1)
}

// startReplica starts a process that runs until kill is called.
func startReplica(ctx context.Context, s demo.Stage) (kill func(), _ error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, self)
	cmd.Env, cmd.Stderr = append(os.Environ(), asReplica+"="+s.Kubeconfig), os.Stderr
	return func() {
		_ = cmd.Process.Kill() // It may have been killed already.
		_ = cmd.Wait()
	}, cmd.Start()
}

// newNode returns a node that wants a reboot. The first letter of its name is its zone.
func newNode(name string) *corev1.Node {
	return &corev1.Node{ObjectMeta: metav1.ObjectMeta{
		Name: name, UID: types.UID(name),
		Labels: map[string]string{corev1.LabelTopologyZone: name[:1]}, Annotations: map[string]string{stateKey: wanted},
	}}
}

// describe returns what a node's condition says, and whether it is cordoned.
func describe(node *corev1.Node) string {
	text := "nothing"
	for _, c := range node.Status.Conditions {
		if c.Type == condition {
			text = c.Message
		}
	}
	if node.Spec.Unschedulable {
		text += ", cordoned"
	}
	return text
}

// markRebooted does what a node's agent would after the reboot.
func markRebooted(ctx context.Context, c client.Client, name string) error {
	node := newNode(name)
	patch := client.MergeFrom(node.DeepCopy())
	node.Annotations[stateKey] = rebooted
	return c.Patch(ctx, node, patch)
}

func story(ctx context.Context, s demo.Stage) error {
	// await waits for a node's description to begin with want, and tells it.
	await := func(name, want string) error {
		node := &corev1.Node{}
		err := demo.Until(ctx, func() (bool, error) {
			err := s.Admin.Get(ctx, types.NamespacedName{Name: name}, node)
			return strings.HasPrefix(describe(node), want), err
		})
		s.Say(name+":", describe(node))
		return err
	}
	add := func(name, want string) error {
		node := newNode(name)
		node.Spec.Unschedulable = name == "b1"
		return cmp.Or(s.Admin.Create(ctx, node), await(name, want))
	}

	killFirst, err := startReplica(ctx, s)
	if err != nil {
		return err
	}
	defer killFirst()
	if err := errors.Join(add("a1", "it has"), add("b1", "it has")); err != nil {
		return err
	}
	killSecond, err := startReplica(ctx, s)
	if err != nil {
		return err
	}
	defer killSecond()
	if err := errors.Join(add("c1", "it has"), add("a2", "waiting")); err != nil {
		return err
	}

	s.Say("the first replica is killed, b1 comes back, and a1 is deleted")
	killFirst()
	return errors.Join(
		markRebooted(ctx, s.Admin, "b1"), await("b1", "done"),
		s.Admin.Delete(ctx, newNode("a1")), await("a2", "it has"),
		markRebooted(ctx, s.Admin, "a2"), await("a2", "done"),
	)
}

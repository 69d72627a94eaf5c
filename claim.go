package leaselock

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock/internal/chance"
	"github.com/leaselock/leaselock/internal/queue"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/txn"
)

// Claim gives the Lease to a named holder, such as a Machine, across reconciles and restarts. It takes a
// free or expired Lease, or renews the holder's own; any number of Claims need one [Client.Unclaim].
// Nothing renews it in between, so call again within [Status.RenewAfter].
//
// The call must have [WithTTL] or [WithoutExpiry]. Renewal never shortens a Claim and keeps its acquire time,
// but a Claim that has lapsed starts anew. With [WithLimit] it is a share, and the Status describes that share.
//
// Claim does not wait, but inside a [Waitlist] it keeps a place in line. It fails with a [*HeldError] if a Lock or another holder has the Lease, and with
// [ErrOverdue], without renewing, once the Claim is older than [WithMaxHold]. With those errors the Status
// still describes the Lease. After any other error the Claim may have landed, and repeating it is safe.
func (c *Client) Claim(ctx context.Context, key types.NamespacedName, holder string, opts ...Option) (Status, error) {
	s, err := c.claim(ctx, atClaim, key, holder, opts)
	return s, failureOn("claim", s.Key, err)
}

// Extend is [Client.Claim] for a holder that must not start anew: unless holder has the Lease, and its Claim
// has not lapsed, it fails with [ErrNotHeld].
func (c *Client) Extend(ctx context.Context, key types.NamespacedName, holder string, opts ...Option) (Status, error) {
	s, err := c.claim(ctx, atExtend, key, holder, opts)
	return s, failureOn("extend", s.Key, err)
}

func (c *Client) claim(ctx context.Context, at site, key types.NamespacedName, holder string, opts []Option) (Status, error) {
	s, key, err := c.claimSettings(at, key, holder, opts)
	if err == nil {
		s, err = s.withClaimTTL()
	}
	if err != nil {
		return unknownStatus(key), err
	}
	cl := &claimer{
		lease: c.lease(key, s), extendOnly: at == atExtend,
		renewBelow: s.renewBelow, maxHold: s.maxHold, holderGone: s.holderGone,
		hold: record.Hold{
			Kind: record.Claim, Holder: holder, Nonce: chance.From(ctx).Nonce(),
			TTL: s.ttl, Limit: s.limit, Reason: s.reason, Meta: s.meta,
		},
	}
	if v := visitIn(ctx); v == nil || cl.extendOnly {
		err = cl.run(ctx)
	} else {
		s.identity, s.reason = cmp.Or(s.identity, "leaselock"), ""
		standIn := &Lock{client: c, key: key, settings: &s}
		err = v.ask(ctx, []*Lock{standIn}, true, func(kept turns) error {
			cl.inTurn, cl.othersWait = true, c.lines.Busy(key)
			return kept.lend(standIn.id(), func(turn *record.Hold, displaced []record.Holding) (bool, error) {
				cl.turn = turn
				err := cl.run(ctx)
				cl.displaced = append(cl.displaced, displaced...)
				return err == nil && cl.took, err
			})
		})
	}

	observer := c.observer(key, s)
	observer.Asked(record.Claim, outcome(ctx, cl.took, err))
	if err == nil {
		observer.TookOver(ctx, cl.view.Record, holder, cl.displaced)
	}
	if own, ok := cl.view.Find(cl.hold); ok && cl.view.Source >= txn.Observed {
		return vacantStatus(cl.view).of(cl.view, own, s.maxHold), err
	}
	return leaseStatus(key, cl.view, s.maxHold), err
}

func (c *Client) claimSettings(at site, key types.NamespacedName, holder string, opts []Option) (settings, types.NamespacedName, error) {
	defaults := c.defaults
	if problem := checkText("the holder", holder, maxHolder); problem != "" {
		return defaults, key, invalid(problem)
	}
	defaults.ttl = 0 // A default would let a long Claim lapse unseen.
	return defaults.forKey(at, key, opts)
}

func (s settings) withClaimTTL() (settings, error) {
	if s.noExpiry == (s.ttl > 0) {
		return s, invalid("say how long the Claim lasts: pass one of WithTTL and WithoutExpiry in this call")
	}
	if s.noExpiry {
		s.ttl = record.MaxTTL
	}
	return s, s.checkRenewBelow()
}

// A claimer is one call of Claim or Extend.
type claimer struct {
	lease               txn.Lease
	hold                record.Hold
	extendOnly          bool
	renewBelow, maxHold time.Duration
	holderGone          func(context.Context, Status) (bool, error)

	// These are set inside a Waitlist.
	inTurn, othersWait bool
	turn               *record.Hold // the Lock that has been kept for it

	view      txn.View
	took      bool // its last write began a Claim, and did not renew one
	displaced []record.Holding
}

func (cl *claimer) run(ctx context.Context) error {
	res, err := cl.lease.Run(ctx, txn.Brief(), cl.lease.Recall(), func(v txn.View, _ txn.Facts) (*record.Write, error) {
		return cl.decide(ctx, v)
	})
	cl.view, cl.displaced = res.View, res.Displaced
	if errors.Is(err, txn.ErrAltered) && cl.took {
		_, _ = unclaim(ctx, cl.lease, cl.hold.Holder) // If this fails too, what was stored expires.
		cl.view = cl.view.Stale()
	}
	return err
}

func (cl *claimer) decide(ctx context.Context, v txn.View) (*record.Write, error) {
	r, holder := v.Reading, cl.hold.Holder
	own, mine := v.Find(cl.hold)
	switch {
	case v.Terminating && cl.extendOnly:
		return nil, fmt.Errorf("%w by %q: the Lease is being deleted", ErrNotHeld, holder)
	case v.Terminating:
	case mine && v.UntilLapsed(own) > 0:
		return cl.renew(v, own)
	case cl.extendOnly && mine && untilOverdue(own, v.Now, cl.maxHold) <= 0:
		return nil, fmt.Errorf("%w by %q: its Claim has lapsed, and was %w", ErrNotHeld, holder, ErrOverdue)
	case cl.extendOnly:
		return nil, fmt.Errorf("%w by %q", ErrNotHeld, holder)
	case mine:
		r = r.Ending(own)
	}
	step, err := cl.admit(ctx, v, r)
	if cl.took = step.Action == queue.Take; err == nil && !cl.took {
		err = refusal(v.Key, step.Blocker)
	}
	return step.Write, err
}

// admit decides whether a new Claim may begin. r is v, with any lapsed Claim of the holder's counted as ended.
func (cl *claimer) admit(ctx context.Context, v txn.View, r record.Reading) (queue.Step, error) {
	if cl.turn != nil {
		if kept, ok := r.Find(*cl.turn); ok {
			return queue.TakeTurn(r.Ending(kept), cl.hold)
		}
	}
	if r.UntilAdmitted(cl.hold.Limit) <= 0 {
		if cl.othersWait {
			return queue.Step{Blocker: record.Blocker{Name: "an earlier request"}}, nil
		}
		return queue.Try(r, cl.hold, cl.inTurn)
	}
	// No waiting Lock can take over from a holder that is gone, so a takeover overtakes nobody.
	var replaced []record.Holding
	for _, h := range v.Holdings {
		named := h.Kind == record.Claim || h.Kind == record.Foreign && !v.Shared() && !v.IsName()
		if cl.holderGone == nil || v.Source == txn.Remembered || v.Terminating || !named || r.UntilExpired(h) <= 0 {
			continue
		}
		gone, err := cl.holderGone(ctx, vacantStatus(v).of(v, h, cl.maxHold))
		if err != nil {
			return queue.Step{}, fmt.Errorf("check whether %q is gone: %w", h.Holder, err)
		}
		if gone {
			r, replaced = r.Ending(h), append(replaced, h)
		}
		if r.UntilAdmitted(cl.hold.Limit) <= 0 {
			break
		}
	}
	r.Now = cl.lease.Store.Now() // The caller's function may have taken a while.
	step, err := queue.TakeTurn(r, cl.hold)
	if step.Action == queue.Take {
		step.Write.Displaced = append(replaced, step.Write.Displaced...)
	}
	return step, err
}

// renew decides about the holder's own live Claim.
func (cl *claimer) renew(v txn.View, own record.Holding) (*record.Write, error) {
	hold, left := cl.hold, v.UntilLapsed(own)
	switch {
	case own.Limit != record.Exclusive && hold.Limit == record.Exclusive:
		return nil, invalid(fmt.Sprintf("%q has a share of this key: pass WithLimit to renew it, or unclaim it first", hold.Holder))
	case untilOverdue(own, v.Now, cl.maxHold) <= 0:
		return nil, fmt.Errorf("%w: %q has had it for more than %v, and should unclaim it", ErrOverdue, hold.Holder, cl.maxHold)
	}
	longEnough := cl.renewBelow > 0 && left > cl.renewBelow && (hold.TTL < record.MaxTTL || left == record.Forever)
	sameLimit := own.Limit == record.Exclusive || own.Limit == max(hold.Limit, own.Slot+1)
	if longEnough && sameLimit && !v.Now.Disputed && v.Complete(hold) {
		return nil, nil
	}
	if v.Spec.LeaseDurationSeconds != nil {
		hold.TTL = max(hold.TTL, left)
	}
	return v.Renew(own, hold, v.Now)
}
